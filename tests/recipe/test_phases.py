"""What each phase may change, watched in real runs."""

import pytest
import torch
from lightning.pytorch import Callback

from tests.support import plain
from tests.support.models import random_episodes
from tests.support.runs import small_run

TIPPED = {"data.env": "tests.support.envs.Tipping"}
WATCHED = {**TIPPED, "trainer.callbacks+": f"{__name__}.Watch"}


class Watch(Callback):
    def __init__(self):
        self.weights, self.base, self.policy_steps, self.rates, self.clip_fractions = [], [], [], [], []

    def on_fit_start(self, trainer, agent):
        self.on_train_epoch_end(trainer, agent)

    def on_train_batch_end(self, trainer, agent, outputs, batch, batch_idx):
        self.rates.append([optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers])
        if batch_idx == 0 and agent.phase == "rl":
            row = agent.metrics.compute()
            self.clip_fractions.append((row["policy/clip_fraction"], row["policy/approx_kl"]))

    def on_train_epoch_end(self, trainer, agent):
        self.weights.append({name: weight.clone() for name, weight in agent.state_dict().items()})
        self.base.append(
            {n: w.detach().clone() for n, w in agent.backbone.named_parameters() if "lora_" not in n}
        )
        self.policy_steps.append({int(state["step"]) for state in trainer.optimizers[0].state.values()})


def role(weights, name):
    return {key.partition(".")[2]: weight for key, weight in weights.items() if key.startswith(f"{name}.")}


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    return small_run(tiny_model, tmp_path_factory.mktemp("runs"), {**WATCHED, "model.quantization": "nf4"})


def test_each_phase_changes_all_of_its_own_weights_and_no_others(run):
    start, sft, warm, first_rl, second_rl = run.callback(Watch).weights

    def of(*roles):
        return {name for name in start if name.partition(".")[0] in roles}

    assert changed(start, sft) == of("policy")
    calibration = {f"value_head.{name}" for name in ("offset", "scale", "calibrated")}
    critic = of("critic", "value_head") - calibration
    assert changed(sft, warm) - calibration == of("reference") | critic
    assert changed(warm, first_rl) == changed(first_rl, second_rl) == of("policy") | critic
    assert not changed(run.callback(Watch).base[0], run.callback(Watch).base[-1])


def test_the_reference_is_the_sft_result_to_the_bit(run):
    _, sft, warm, _, end = run.callback(Watch).weights
    assert not changed(role(sft, "policy"), role(warm, "policy"))
    assert not changed(role(sft, "policy"), role(end, "reference"))
    kl = run.metric("kl/reference")
    assert abs(kl[2]) < 1e-5 < abs(kl[3])


def test_rl_starts_a_fresh_optimiser_at_its_own_rates(run):
    watch = run.callback(Watch)
    assert watch.policy_steps == [set(), {4}, set(), {2}, {4}]
    assert [policy for policy, _ in watch.rates[:4]] == pytest.approx([1e-2, 7.5e-3, 5e-3, 2.5e-3])
    assert watch.rates[-1] == [1e-3, 1e-3]


@pytest.mark.guard
def test_annealing_lowers_only_the_policys_rate_over_the_rl_epochs(tiny_model, tmp_path):
    rates = small_run(tiny_model, tmp_path, {**WATCHED, "model.anneal_lr": True}).callback(Watch).rates
    assert [policy for policy, _ in rates[-4:]] == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert {critic for _, critic in rates} == {1e-3}


@pytest.mark.guard
def test_without_sft_the_reference_is_the_adapter_that_the_run_started_from(run, tiny_model, tmp_path):
    options = {**WATCHED, "model.adapter": str(run.path / "adapter"), "phases.sft_epochs": 0}
    second = small_run(tiny_model, tmp_path, options)
    started_from = role(run.agent.state_dict(), "policy")
    assert not changed(started_from, role(second.agent.state_dict(), "reference"))
    assert abs(second.metric("kl/reference")[1]) < 1e-5


@pytest.mark.parametrize("stopped_after", [1, 2, 3])
@pytest.mark.guard
def test_a_resumed_run_ends_with_the_same_weights(run, tiny_model, tmp_path, stopped_after):
    options = {**TIPPED, "model.quantization": "nf4"}
    stopped = small_run(tiny_model, tmp_path, {**options, "trainer.max_epochs": stopped_after})
    resumed = small_run(tiny_model, tmp_path, {**options, "ckpt_path": stopped.checkpoint})
    assert not changed(run.agent.state_dict(), resumed.agent.state_dict())


@pytest.mark.parametrize(
    ("interval", "epochs"), [(1, [-1, 0, 1, 2, 3, 4, 5]), (4, [-1, 1, 3, 5]), (None, [-1, 1, 5])]
)
@pytest.mark.guard
def test_validation_runs_first_after_sft_at_the_interval_and_last(tiny_model, tmp_path, interval, epochs):
    options = {"trainer.max_epochs": 6, "phases.sft_epochs": 2, "trainer.check_val_every_n_epoch": interval}
    assert list(small_run(tiny_model, tmp_path, options).metric("val/return")) == epochs


def test_sft_learns_to_stop_although_the_pad_token_is_the_stop_token(tiny_model, tmp_path):
    options = {
        "trainer.max_epochs": 1,
        "data.demos": 160,
        "data.val_temperature": 0,
        "data.save_token_ids": True,
    }
    run = small_run(tiny_model, tmp_path, options)
    stop = run.agent.tokenizer.pad_token_id
    assert stop == run.agent.tokenizer.eos_token_id

    def stops(name):
        return {
            turn["reply_ids"][1:] == [stop] for episode in run.episodes(name) for turn in episode["turns"]
        }

    assert (stops("val-start"), stops("val-0000")) == ({False}, {True})


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "options",
    [
        {"model.dtype": "bfloat16", "model.activation_checkpointing": True},
        {"model.dtype": "float16", "model.optimizer": "adamw_8bit", "model.lora_rank": 64},
    ],
    ids=["bfloat16", "float16"],
)
@pytest.mark.guard
def test_in_16_bits_the_first_minibatch_is_unclipped_and_the_policy_learns(
    tiny_model, tmp_path, accelerator, options
):
    options = {**options, "model.quantization": "nf4", "model.micro_batch_tokens": 64, "model.sft_lr": 3e-3}
    run = small_run(tiny_model, tmp_path, {**WATCHED, **options, "trainer.accelerator": accelerator})
    watch = run.callback(Watch)
    assert watch.clip_fractions == [(0.0, 0.0)] * 2
    assert set(run.metric("policy/skipped_steps").values()) == {0}
    assert changed(role(watch.weights[-2], "policy"), role(watch.weights[-1], "policy"))
    assert {weight.dtype for weight in watch.weights[-1].values()} == {torch.float32, torch.bool}


def test_a_checkpoint_gives_the_same_values_and_validation(run, tiny_model, tmp_path):
    options = {**TIPPED, "model.quantization": "nf4", "ckpt_path": run.checkpoint}
    loaded = small_run(tiny_model, tmp_path, options, command="validate")
    assert [e["turns"] for e in loaded.episodes("val")] == [e["turns"] for e in run.episodes("val-0003")]
    turn = random_episodes()[0].turns[0]
    with torch.no_grad():
        assert plain.values(loaded.agent, turn) == plain.values(run.agent, turn)
