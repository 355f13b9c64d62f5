"""On-policy distillation, against the exact reverse KL and a teacher that plain transformers runs."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from datamodules import Episode, Rollout, Turn
from datamodules.episode import TurnCredit, turns_of
from envs.errors import UserError
from modules import Agent
from modules.algorithm.choices import Algorithm
from modules.algorithm.credit import Credit
from modules.memory.estimate import estimate_memory
from modules.model.backbone import POLICY
from modules.model.random_model import train_tokenizer
from tests.support import plain
from tests.support.models import (
    assert_same_gradient,
    random_episodes,
    rescored,
    save_tiny_model,
    take_gradients,
)
from tests.support.runs import Run, overlay, small_run

TEMPERATURE, WEIGHT = 0.7, 0.5


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("larger"), hidden_size=96, num_hidden_layers=3)


@pytest.fixture(scope="module")
def teachers(tiny_model, larger, tmp_path_factory):
    """Each one's folder, and the model itself. The adapters have another shape than the policy's."""
    made = {"a model": (larger, AutoModelForCausalLM.from_pretrained(larger))}
    for kind, base in (("an adapter on the same base", tiny_model), ("an adapter on another", larger)):
        torch.manual_seed(3)
        lora = LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).eval()
        model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
        made[kind] = str(folder), model
    return made


def student(base, teacher, **options):
    agent = Agent(base, quantization="none", lora_rank=4, teacher=teacher, loss_divisor=1, **options)
    agent.algorithm = Algorithm(agent.options.loss_settings(), Credit("none", teacher_weight=WEIGHT), False)
    agent.load_weights(torch.device("cpu"), with_teacher=True)
    for weight in agent.backbone.adapter_parameters(POLICY).values():
        weight.data.normal_(std=0.05)
    return agent


def scored(agent, episodes):
    rollout = Rollout(episodes, temperature=TEMPERATURE)
    for turn in turns_of(episodes):
        turn.sampled_logprobs = torch.zeros(len(turn.reply_ids))
    agent.learner.score(episodes, rollout, trust_sampler=False)
    return rollout


@torch.no_grad()
def teachers_logprobs(model, ids):
    return (model(torch.tensor([ids])).logits[0] / TEMPERATURE).log_softmax(-1)


def test_the_expected_gradient_is_that_of_the_reverse_kl(tiny_model, teachers):
    (folder, model), context = teachers["a model"], [5, 9, 30]
    agent = student(tiny_model, folder, level="token")
    every_token = range(agent.backbone.config.vocab_size)
    rollout = scored(agent, [Episode("", 0, [Turn("", "", "", 0.0, context, [one])]) for one in every_token])
    for turn in turns_of(rollout.episodes):  # each reply counts as often as it would be sampled
        rescored(turn, importance_weights=len(every_token) * turn.scores.logprobs.exp())
        turn.credit = TurnCredit(*torch.zeros(3, 1))
    agent.learner.improve_policy(rollout.episodes, rollout)
    ours = take_gradients(agent, POLICY)
    own = (plain.logits(agent, POLICY, context)[-1] / TEMPERATURE).log_softmax(-1)
    (WEIGHT * (own.exp() * (own - teachers_logprobs(model, context)[-1])).sum()).backward()
    assert_same_gradient(ours, take_gradients(agent, POLICY))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("an adapter on the same base", {"level": "turn", "lora_targets": ["q_proj", "v_proj"]}),
        ("an adapter on the same base", {"level": "token"}),
        ("an adapter on another", {"level": "turn", "clip_level": "token"}),
    ],
)
def test_each_token_adds_its_own_gap_to_its_turns_advantage(tiny_model, teachers, kind, options):
    folder, model = teachers[kind]
    agent = student(tiny_model, folder, importance_cap=None, micro_batch_tokens=40, **options)
    assert (agent.learner.teacher[0].backbone is agent.backbone) == ("same" in kind)
    rollout = scored(agent, random_episodes())
    for turn in turns_of(rollout.episodes):
        turn.credit = TurnCredit(*torch.randn(3, 1 if options["level"] == "turn" else len(turn.reply_ids)))
    agent.learner.improve_policy(rollout.episodes, rollout)
    ours, loss, kls = take_gradients(agent, POLICY), 0, []
    for turn in turns_of(rollout.episodes):
        rows = teachers_logprobs(model, turn.context_ids + turn.reply_ids)[len(turn.context_ids) - 1 : -1]
        own = plain.logprobs(agent, POLICY, turn, TEMPERATURE)
        gaps = rows[range(len(own)), turn.reply_ids] - own.detach()
        loss -= (own * (turn.loss_advantages + WEIGHT * gaps)).sum() / len(rollout.episodes)
        kls.append(-gaps.sum().item())
    loss.backward()
    assert_same_gradient(ours, take_gradients(agent, POLICY))
    assert agent.metrics.compute()["kl/teacher"] == pytest.approx(sum(kls) / len(kls), rel=1e-4)


def test_the_estimate_counts_the_teachers_weights(tiny_model, teachers):
    def peak(teacher):
        options = Agent(tiny_model, quantization="none", teacher=teacher).options
        return estimate_memory(
            AutoConfig.from_pretrained(tiny_model), options, False, 64, 2, torch.device("cpu")
        ).peak

    for kind, (folder, model) in teachers.items():
        weights = (one for name, one in model.named_parameters() if "same" not in kind or "lora_" in name)
        assert peak(folder) - peak(None) == pytest.approx(sum(one.nbytes for one in weights), rel=0.1)


def test_a_teacher_with_another_tokenizer_or_none_at_all_is_refused(tiny_model, larger, tmp_path):
    other = shutil.copytree(larger, tmp_path / "other")
    train_tokenizer(["system user assistant of other words"], 270).save_pretrained(other)
    with pytest.raises(UserError, match=f"model.teacher={other} has another tokenizer than model.base_model"):
        small_run(tiny_model, tmp_path / "runs", {"model.teacher": str(other)})
    with pytest.raises(UserError, match=r"Set model\.teacher"):
        small_run(tiny_model, tmp_path / "runs", overlay("distill"))
    assert not (tmp_path / "runs").exists()


@pytest.mark.guard
def test_a_student_learns_from_its_teacher_alone_resumes_exactly_and_is_tested_without_it(
    tiny_model, tmp_path
):
    usual = {"data.env.delay": 0, "data.val_episodes": 32, "data.demos": 64, "phases.sft_epochs": 3}
    usual |= {"model.check_gradient": False, "trainer.check_val_every_n_epoch": 20}
    right, wrong = ({"data.env.demonstrated_accuracy": share} for share in (1, 0))
    teacher = small_run(tiny_model, tmp_path, usual | right | {"trainer.max_epochs": 3}).path / "adapter"
    options = overlay("distill") | {
        "model.teacher": str(teacher),
        "model.lr": 3e-3,
        "data.episodes_per_epoch": 32,
    }
    run = small_run(tiny_model, tmp_path, usual | wrong | options | {"trainer.max_epochs": 10})
    kl, success = run.metric("kl/teacher"), run.metric("val/success")
    assert kl[9] < kl[3] / 2 and success[9] > success[2] + 0.2
    assert all(
        turn["advantage"] == 0 > turn["teacher_logprob"] for turn in run.episodes("train-0003")[0]["turns"]
    )
    resumed = Run(["fit", f"--ckpt_path={run.path / 'checkpoints' / 'sft.ckpt'}", "--trainer.max_epochs=5"])
    assert resumed.metric("kl/teacher") == {epoch: kl[epoch] for epoch in (3, 4)}
    shutil.rmtree(teacher)
    assert Run(["test", f"--ckpt_path={run.path}"]).metric("test/episodes_played") == {-1: 32}
