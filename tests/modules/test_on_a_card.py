"""What only real CUDA kernels, graphs and memory can show."""

import pytest
import torch

from datamodules.episode import turns_of
from envs import UserError
from modules import Agent
from modules.checks.gradient import TOLERANCES, check_gradient
from modules.model.backbone import POLICY
from tests.modules.test_decoding import RARE_STOPS, replies
from tests.modules.test_gradient_check import DTYPES, cut_the_base, plant_in_activation, plant_in_rope
from tests.modules.test_samplers import assert_logprobs_match
from tests.modules.test_triton_attention import run_check
from tests.support import plain
from tests.support.architectures import ARCHITECTURES, save_architecture
from tests.support.models import (
    assert_same_gradient,
    make_agent,
    random_episodes,
    save_tiny_model,
    take_gradients,
)
from tests.support.runs import Run, small_run

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:Decoding goes on without")]

CARD = "cuda"


def test_the_triton_kernel_equals_attention_written_out_for_each_head():
    run_check("card")


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_each_architecture_keeps_its_path_its_kernel_and_its_graphs(tmp_path, model_type):
    agent = make_agent(save_architecture(tmp_path, model_type), CARD, quantization="nf4")
    assert agent.backbone.path == ARCHITECTURES[model_type][0], agent.backbone.why_plain
    replies(agent)
    assert_logprobs_match(agent, 0.3)
    assert 0 < check_gradient(agent.learner.scorer, agent.tokenizer) < TOLERANCES[agent.backbone.dtype]


@DTYPES
def test_graphs_give_the_eager_replies(tiny_model, dtype):
    agent = make_agent(tiny_model, CARD, quantization="nf4", dtype=dtype)
    replayed = replies(agent, RARE_STOPS, rows=40)
    agent.sampler.cuda_graphs = False
    eager = replies(agent, RARE_STOPS, rows=40)
    assert replayed[0] == eager[0] and torch.equal(replayed[1], eager[1])


def test_a_rollouts_copies_of_the_weights_change_no_reply(tmp_path):
    source = save_tiny_model(tmp_path, hidden_size=2048, intermediate_size=1024)
    without, copying = (make_agent(source, CARD, quantization="nf4", free_gib=gib) for gib in (2, 16))
    if not copying.sampler.copied_layers:
        pytest.skip("on this card bitsandbytes dequantises none of these layers")
    expected, actual = (replies(agent, RARE_STOPS, rows=40) for agent in (without, copying))
    assert actual[0] == expected[0] and torch.equal(actual[1], expected[1])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.01), ("bfloat16", 0.08)])
@pytest.mark.parametrize("budget", [40, 1000])
def test_the_gradient_of_packs_is_that_of_plain_rows(tiny_model, dtype, tolerance, budget):
    agent = make_agent(tiny_model, CARD, quantization="nf4", dtype=dtype, micro_batch_tokens=budget)
    turns = turns_of(random_episodes())
    for scored in agent.learner.scorer.replies(POLICY, turns, 0.6):
        scored.logprobs.sum().backward()
    packed = take_gradients(agent, POLICY)
    sum(plain.logprobs(agent, POLICY, turn, 0.6).sum() for turn in turns).backward()
    expected = take_gradients(agent, POLICY)
    print(dtype, float((packed - expected).norm() / expected.norm()))
    assert_same_gradient(packed, expected, tolerance)


@DTYPES
@pytest.mark.parametrize("plant", [plant_in_rope, plant_in_activation, cut_the_base])
def test_the_gradient_check_passes_the_right_gradient_and_no_planted_one(
    tiny_model, monkeypatch, dtype, plant
):
    def miss():
        agent = Agent(tiny_model, dtype=dtype, lora_rank=4, dequantized_gib=0)
        agent.load_weights(torch.device(CARD))
        return check_gradient(agent.learner.scorer, agent.tokenizer)

    assert 0 < miss() < TOLERANCES[getattr(torch, dtype)]
    plant(monkeypatch)
    with pytest.raises(UserError, match="The gradient is wrong"):
        miss()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_resumed_run_ends_as_an_unbroken_one(tiny_model, tmp_path, dtype):
    options = {"trainer.accelerator": "auto", "model.quantization": "nf4", "model.dtype": dtype}
    options |= {"data.env": "tests.support.stopping.Restless", "trainer.check_val_every_n_epoch": 1}
    whole, again = (small_run(tiny_model, tmp_path, options) for _ in range(2))
    stopped = small_run(tiny_model, tmp_path, options | {"trainer.max_epochs": 3})
    resumed = Run(["fit", f"--ckpt_path={stopped.path}", "--trainer.max_epochs=4"])
    weights = [
        torch.cat([weight.flatten().float().cpu() for weight in run.agent.state_dict().values()])
        for run in (whole, again, resumed, stopped)
    ]
    repeated, after_resume, last_epoch = (float((other - weights[0]).norm()) for other in weights[1:])
    print(f"{dtype}: a repeat is {repeated} away, a resume {after_resume}, the epoch before {last_epoch}")
    assert after_resume <= max(0.01 * last_epoch, 3 * repeated)  # a card's sums have no fixed order


@pytest.fixture
def allow():
    """Lets the allocator take only so many bytes more."""

    def cap(more):
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more) / total)

    yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_an_update_that_runs_out_of_memory_gives_the_same_gradient(tmp_path, allow):
    source = save_tiny_model(tmp_path, num_hidden_layers=8, intermediate_size=8192)
    options = {"dtype": "float32", "activation_checkpointing": "auto", "micro_batch_tokens": 8192}
    agent, episodes = make_agent(source, CARD, **options), random_episodes(200)
    agent.learner.imitate(episodes)
    expected = take_gradients(agent, POLICY)
    allow(2**28)
    with pytest.warns(UserWarning, match="ran out of memory"):
        agent.learner.imitate(episodes)
    assert_same_gradient(take_gradients(agent, POLICY), expected, 1e-3)


def test_a_rollout_that_runs_out_of_memory_gives_the_same_replies(tmp_path, allow):
    agent = make_agent(save_tiny_model(tmp_path, head_dim=128), CARD, dtype="float32")  # a cache of 1 GiB
    expected = replies(agent)
    allow(2**28)
    with pytest.warns(UserWarning, match="ran out of memory in a rollout"):
        assert replies(agent)[0] == expected[0]
