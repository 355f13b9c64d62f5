"""Names each option that the user set, and that the other options leave with nothing to do."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.playground import Playground
from modules import Agent, LocalSampler
from modules.model.loading import compute_dtype
from recipe.config.arguments import read_config, typed_options
from recipe.config.shipped import shipped
from recipe.config.typed import Config

_POLICY_IN_RL = (
    "model.lr model.anneal_lr model.objective model.clip model.clip_level model.entropy_coef model.stop_kl "
    "model.loss_divisor model.importance_cap model.skip_flat_groups kl.coef kl.target kl.placement "
    "kl.warn_above model.teacher advantages.teacher_weight"
)
_DAGGER = "data.teacher data.max_labels data.dagger_replays model.dagger_lr"
_AFTER_IMITATION = (
    "model.level model.critic_lr model.value_clip data.group_size data.strategy advantages.estimator "
    "advantages.gamma advantages.lam advantages.whiten data.passes"
)
_AFTER_SFT = f"{_AFTER_IMITATION} data.episodes_per_epoch {_DAGGER}"


def warn_of_idle_options(config: Config, agent: Agent, playground: Playground) -> None:
    chosen = set(config.chosen)
    for names, reason in _idle(config, agent, playground):
        named = [name for name in names.split() if any(f"{one}.".startswith(f"{name}.") for one in chosen)]
        if named:
            chosen = {one for one in chosen if not any(f"{one}.".startswith(f"{name}.") for name in named)}
            rank_zero_warn(f"{', '.join(named)} {'has' if len(named) == 1 else 'have'} no effect: {reason}.")


def chosen_options(args: Sequence[str], changed: Mapping[str, Any]) -> set[str]:
    """What the user set. `changed` has the options that differ from their defaults.

    A shipped config serves every algorithm, so only its edits count. A saved one lists every option, so only
    those in `changed` do.
    """
    chosen = set()
    for name, value in typed_options(args):
        if name != "config":
            chosen.add(name.removesuffix("+"))
        elif (path := Path(value).expanduser()).is_file():
            own = read_config(path)
            namesakes = [
                read_config(one) for one in shipped("configs").rglob("*.yaml") if one.name == path.name
            ]
            for option, setting in own.items():
                as_shipped = any(option in config and config[option] == setting for config in namesakes)
                if as_shipped or setting is None:
                    chosen.discard(option)
                elif "format" not in own or option in changed:
                    chosen.add(option)
    # A section may be given whole, as a dict or as a file.
    return chosen | {option for option in changed if option.partition(".")[0] in chosen}


def _idle(config: Config, agent: Agent, playground: Playground) -> Iterator[tuple[str, str]]:
    model, data, schedule, algorithm = config.model, config.data, config.phases, agent.algorithm
    max_epochs, device, chosen = config.max_epochs, config.device, config.chosen
    estimator, objective = algorithm.credit.function, algorithm.loss.function
    last_phase = schedule.last_phase(max_epochs)
    is_local = isinstance(agent.sampler, LocalSampler)
    yield "trainer.gradient_clip_algorithm", "gradients are clipped by their norm, to model.max_grad_norm"
    yield (
        "trainer.reload_dataloaders_every_n_epochs trainer.use_distributed_sampler trainer.sync_batchnorm "
        "trainer.limit_predict_batches",
        "this recipe has no use for it",
    )
    if not schedule.sft_epochs:
        shared = " model.sft_lr data.sft_minibatch_size" * (not schedule.dagger_epochs)
        yield f"data.demos{shared}", "phases.sft_epochs=0, so there is no SFT"
    if not schedule.dagger_epochs:
        yield _DAGGER, "phases.dagger_epochs=0, so there is no DAgger"
    if data.teacher == "expert":
        yield "data.max_labels", "it bounds only a hosted teacher"
    if last_phase == "sft":
        yield f"{_POLICY_IN_RL} {_AFTER_SFT}", f"trainer.max_epochs={max_epochs} ends the run with SFT"
    if last_phase == "dagger":
        yield (
            f"{_POLICY_IN_RL} {_AFTER_IMITATION}",
            f"trainer.max_epochs={max_epochs} ends the run with DAgger",
        )
    if last_phase == "critic_warmup":
        yield _POLICY_IN_RL, f"trainer.max_epochs={max_epochs} ends the run before RL"
    if model.teacher:
        yield "model.skip_flat_groups", "model.teacher teaches in flat groups too"
    else:
        yield "advantages.teacher_weight", "model.teacher is not set"
    if "lam" not in estimator.wants:
        yield "advantages.lam", f"{estimator.label} takes no λ"
    if "gamma" not in estimator.wants and not algorithm.has_critic:
        yield "advantages.gamma", f"{estimator.label} does not discount"
    if "final_values" not in estimator.wants:
        yield "advantages.bootstrap_truncated", f"{estimator.label} takes no final values"
    if not algorithm.has_critic:
        yield (
            "model.critic_lr model.critic_layers model.critic_memory model.critic",
            f"{estimator.label} has no critic",
        )
    if data.judge and not algorithm.has_critic:
        yield "phases.critic_warmup_epochs", f"with data.judge, {estimator.label} has no critic"
    if model.critic_memory:
        yield "model.critic_lr model.value_clip", "with model.critic_memory the critic takes no steps"
    if "log_ratios" not in objective.wants:
        yield "model.clip_level", f"{objective.label} takes no ratio"
    if "clip" not in objective.wants:
        yield "model.clip", f"{objective.label} does not clip"
    if data.passes == 1 and data.minibatch_size >= data.episodes_per_epoch:
        yield (
            "model.clip model.stop_kl model.value_clip",
            "an epoch has only one step, at which nothing has moved",
        )
    if not config.kl.coef:
        yield "kl.placement", "kl.coef=0"
    if not config.kl.track:
        yield "kl.warn_above", "kl.track=false"
    if model.adapter:
        yield "model.lora_rank model.lora_alpha model.lora_targets", "model.adapter brings its own"
    of_gaps = "model.importance_cap model.sampler_gap_warning"
    is_asked = is_local and any(name in chosen for name in of_gaps.split())  # or the base's config can wait
    if is_asked and compute_dtype(model.dtype, device, agent.blueprint.config) == torch.float32:
        yield of_gaps, "in float32 the local sampler is the trainer"
    if is_local and device.type != "cuda":
        yield "model.sampler.cuda_graphs", "there is no card"
    if data.reply_format == "plain":
        yield "data.action_tag", "data.reply_format=plain has no tags"
    if (
        "data.reply_format" in chosen
        and data.reply_format == "tagged"
        and playground.train_pool.traits().has_rows
    ):
        yield (
            "data.reply_format data.action_tag",
            "these replies are messages, with calls in the template's form",
        )
    if not data.val_episodes:
        validation = "data.val_env data.val_temperature data.val_group_size trainer.check_val_every_n_epoch"
        yield validation, "data.val_episodes=0"
    if playground.train_pool.in_process and playground.val_pool.in_process:
        yield (
            "data.env_timeout data.env_lifetime",
            "the environment runs in this process; see data.env_workers",
        )
    if model.quantization == "none" and model.dequantized_gib:
        yield "model.dequantized_gib", "model.quantization=none"
    if not any(name.startswith("data.chat_template_kwargs") for name in chosen):
        return  # the tokenizer may have to be downloaded
    for name in data.chat_template_kwargs or ():
        tokenizer = agent.tokenizer
        if name not in str(tokenizer.chat_template) + str(inspect.signature(tokenizer.apply_chat_template)):
            yield "data.chat_template_kwargs", f"the chat template never reads {name}"
