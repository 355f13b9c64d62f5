"""What is chosen from the free memory, and the passes that an update saves."""

import pytest
import torch
from lightning.pytorch import Callback

from datamodules import Rollout
from datamodules.episode import TurnCredit, turns_of
from datamodules.sampling import SamplingSettings
from modules.model import free_memory
from modules.model.backbone import POLICY
from modules.scoring import activations
from modules.scoring.packing import Span, pack_spans
from tests.modules.test_samplers import converse
from tests.modules.test_scoring import assert_gradient_matches
from tests.recipe.test_epoch import ON_FORKS
from tests.support.models import (
    assert_same_gradient,
    make_agent,
    random_episodes,
    save_tiny_model,
    take_gradients,
    tokens_run,
)
from tests.support.runs import small_run


def recomputed_blocks(agent):
    blocks = set()
    for index, block in enumerate(agent.backbone.decoder.layers):
        block.mlp.register_forward_pre_hook(
            lambda *_, index=index: blocks.add(index) if torch._C._current_graph_task_id() != -1 else None
        )
    return blocks


@pytest.mark.parametrize("needed", [0, 1, 3, 4])
def test_only_as_many_blocks_are_recomputed_as_the_memory_needs(tmp_path, needed):
    agent = make_agent(save_tiny_model(tmp_path, num_hidden_layers=4), activation_checkpointing="auto")
    turns, room = turns_of(random_episodes()), agent.learner.scorer.room
    [pack] = pack_spans([Span(turn.context_ids + turn.reply_ids[:-1], 1) for turn in turns], 2048)
    room.free_bytes, blocks = room.needed(pack, 4, needed), recomputed_blocks(agent)
    assert_gradient_matches(agent)
    assert blocks == set(range(needed))


def test_the_room_that_a_pass_is_given_holds_what_it_keeps(tmp_path):
    agent = make_agent(save_tiny_model(tmp_path, num_hidden_layers=4), activation_checkpointing="auto")
    scorer, turns = agent.learner.scorer, turns_of(random_episodes(6))
    for index, turn in enumerate(turns):  # or attention's padding would outweigh the tokens
        turn.context_ids = turn.context_ids + [index] * 100
    with torch.profiler.profile(profile_memory=True) as profile:
        scored = next(replies := scorer.replies(POLICY, turns, 1.0))
    kept = sum(e.nbytes() for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    planned = (
        scorer.room.needed(scorer._running, 4 - activations.WORKING_BLOCKS, 0) - activations.LOGITS_BYTES
    )
    assert scored.logprobs.requires_grad and next(replies, None) is None
    assert 0.8 * kept < planned < 1.25 * kept


def test_more_free_memory_gives_larger_passes_and_a_larger_cache(tmp_path):
    source = save_tiny_model(tmp_path, num_hidden_layers=8)
    agents = [make_agent(source, micro_batch_tokens="auto", free_gib=gib) for gib in (0.1, 0.4, 8)]
    budgets, caches = zip(
        *((a.learner.scorer.micro_batch_tokens, a.sampler.capacity) for a in agents), strict=True
    )
    assert activations.SMALLEST_BUDGET == budgets[0] < budgets[1] < budgets[2] == activations.LARGEST_BUDGET
    assert caches[0] < caches[1] < caches[2] == 64 * 4096


def test_memory_that_runs_out_has_more_blocks_recomputed_first(tmp_path):
    agent = make_agent(save_tiny_model(tmp_path, num_hidden_layers=4), activation_checkpointing="auto")
    episodes, scorer = random_episodes(), agent.learner.scorer
    agent.learner.imitate(episodes)
    expected = take_gradients(agent, POLICY)

    def allocate(*_):
        if not scorer._recomputed:
            raise torch.OutOfMemoryError

    agent.backbone.causal_lm.get_input_embeddings().register_forward_pre_hook(allocate)
    with pytest.warns(UserWarning, match="more blocks recomputed"):
        agent.learner.imitate(episodes)
    assert scorer.micro_batch_tokens == 2048
    assert_same_gradient(take_gradients(agent, POLICY), expected)


@pytest.mark.guard
def test_a_resumed_run_chooses_what_it_chose_at_its_start(tiny_model, tmp_path, monkeypatch):
    def run(free_gib, **options):
        monkeypatch.setattr("modules.model.free_memory.free_gib_on", lambda *_: free_gib)
        auto = {
            "model.micro_batch_tokens": "auto",
            "data.max_context_tokens": 1000,
            "trainer.max_epochs": 1,
        }
        made = small_run(tiny_model, tmp_path, auto | options)
        return made, (made.agent.learner.scorer.micro_batch_tokens, made.agent.sampler.capacity)

    first, chosen = run(0.3)
    assert run(4)[1] != chosen
    assert run(4, ckpt_path=first.checkpoint)[1] == chosen
    with pytest.warns(UserWarning, match=r"sized for 0.3 GiB.*model.free_gib=0.25"):
        assert run(0.25, ckpt_path=first.checkpoint)[1] == chosen
    assert run(4, ckpt_path=first.checkpoint, **{"model.free_gib": 4})[1] != chosen


@pytest.mark.parametrize("level", ["turn", "token"])
def test_the_first_minibatch_takes_its_old_logprobs_from_its_own_update(tiny_model, level):
    results = []
    for updated_first in (False, True):
        agent, episodes = make_agent(tiny_model, dtype="bfloat16", level=level), random_episodes()
        for index, turn in enumerate(converse(agent, SamplingSettings(1.0, 6, frozenset()), turns=1)):
            turn.credit = TurnCredit(*torch.full((3, 1 if level == "turn" else 6), index - 1.5))
            episodes[index].turns = [turn]
        rollout, run = Rollout(episodes), tokens_run(agent)
        agent.learner.score(episodes, rollout, False, updated_first=updated_first)
        agent.learner.improve_policy(episodes, rollout)
        old = torch.cat([turn.scores.logprobs for turn in turns_of(episodes)])
        results.append((len(run), take_gradients(agent, POLICY), old, agent.metrics.compute()))
    (passes, *expected), (fewer_passes, *actual) = results
    assert fewer_passes == passes - 1 and expected[2]["policy/sampler_gap"] > 0
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


class SecondEpochsGradient(Callback):
    def on_before_optimizer_step(self, trainer, agent, optimizer):
        if trainer.current_epoch == 1 and not hasattr(self, "gradient"):
            self.gradient = torch.cat(
                [weight.grad.flatten() for weight in optimizer.param_groups[0]["params"]]
            )


@pytest.mark.guard
def test_the_samplers_logprobs_in_that_minibatchs_kl_penalty_barely_change_the_gradient(
    tiny_model, tmp_path, monkeypatch
):
    options = {**ON_FORKS, "model.dtype": "bfloat16", "data.val_episodes": 0}
    options["trainer.callbacks+"] = f"{__name__}.SecondEpochsGradient"
    sparing = small_run(tiny_model, tmp_path, options).callback(SecondEpochsGradient).gradient
    monkeypatch.setattr("modules.LocalSampler.shares_weights", False)
    expected = small_run(tiny_model, tmp_path, options).callback(SecondEpochsGradient).gradient
    print((sparing - expected).norm() / expected.norm())
    assert_same_gradient(sparing, expected, tolerance=0.02)


@pytest.mark.parametrize(
    ("release", "own_cap", "caps"),
    [
        ("5.15.167.4-microsoft-standard-WSL2", 1.0, [(2 + 0.95 * 4) / 12, (2 + 0.95 * 9) / 12]),
        ("5.15.167.4-microsoft-standard-WSL2", 0.4, [0.4, 0.4]),
        ("6.8.0-51-generic", 1.0, []),
    ],
)
def test_under_windows_driver_each_run_is_capped_at_what_is_free(
    tiny_model, monkeypatch, release, own_cap, caps
):
    given, forbid = [own_cap], free_memory.forbid_spilling
    free_memory._users_share.cache_clear()
    monkeypatch.setattr("platform.release", lambda: release)
    monkeypatch.setattr(free_memory, "forbid_spilling", lambda _: forbid(torch.device("cuda", 0)))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: given[-1])
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: given.append(share))
    for free in (4, 9):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free * 2**30, 12 * 2**30))
        make_agent(tiny_model)
    assert given[1:] == pytest.approx(caps)
