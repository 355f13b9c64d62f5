"""`check`: all that can be known of a run before it starts. Only `--play` loads weights."""

import math
import statistics
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from datamodules.checks import require_positive
from datamodules.episode import Episode, turns_of
from datamodules.hooks import Hooks
from datamodules.playing.rules import Rules
from datamodules.tasks.held_out import guard_rows
from envs.base import WITHOUT_USER
from envs.errors import UserError, printable
from modules import VLLMSampler, VLLMServerSampler
from modules.memory.estimate import CUDA_CONTEXT_GIB, GIB, estimate_memory
from modules.model.architecture import path_of
from modules.model.suitability import positions_of
from recipe.analysis.detours import try_detours
from recipe.analysis.duration import Course, describe_duration, in_words
from recipe.analysis.first_calls import try_the_judge, try_the_teacher, try_the_users
from recipe.analysis.outlook import Outlook
from recipe.analysis.probe import IDLE_ACTION, Findings, Probe, compare_splits
from recipe.build import Setup, plain_trainer
from recipe.commands.rehearsal import Rehearsal, course_of, rehearse
from recipe.config.idle_options import warn_of_idle_options

TRAINED = "⟦{}⟧"


def check(setup: Setup, play: int | None = None) -> None:
    """Tries the config, the environment and the chat template, and estimates memory.

    Args:
        play: Also loads the model and plays this many training episodes, to say whether RL has anything to
            learn from, and how long the run will take.
    """
    require_positive("check", play=play)
    if play and not setup.data.options.env:
        raise UserError("`check --play` needs something to play. Set data.env.")
    warn_of_idle_options(setup.config, setup.agent, setup.data.playground)
    setup.phases.check(plain_trainer(setup), setup.config.model.anneal_lr)
    data, rules, findings = setup.data, setup.rules, Findings(_say)
    config = setup.agent.blueprint.check()
    data.playground.train_pool.traits()
    course = course_of(setup)
    episodes: list[Episode] = []
    with _as_fault(findings):
        if data.options.env:
            episodes = _environment(setup, course, findings)
    with _as_fault(findings):
        episodes = _demonstrations(setup, findings) or episodes
    if shown := next((episode for episode in episodes if episode.turns), None):
        _say(f"\nPrompt, as the model sees it. Only the tokens in {TRAINED.format('…')} are trained.\n")
        _say(marked_prompt(shown, rules))
    if episodes:
        _say("\nLengths")
        _lengths(episodes, rules, config, findings)
    _say("\nModel")
    (findings.warn if path_of(config)[0] == "plain" else findings.ok)(setup.agent.blueprint.describe())
    if _teacher_is_sound(setup, findings):
        _say("\nGPU memory, estimated")
        _memory(setup, findings)
    advice = None
    if play and findings.faults:
        _say("\nThe model is not played until the faults are mended.")
    elif play:
        with _as_fault(findings):
            advice = _play(setup, course, play, findings)
    if findings.faults:
        raise UserError("\n".join(["`check` found faults:", *(f"- {fault}" for fault in findings.faults)]))
    _say(f"\nNext: {advice}" if advice else "\nNo faults found.")


def marked_prompt(episode: Episode, rules: Rules) -> str:
    """The second turn's prompt and reply, or the only turn's."""
    turns = episode.turns[:2]
    ids, text, shown = turns[-1].context_ids + turns[-1].reply_ids, "", 0
    for turn in turns:
        start, own = len(turn.context_ids), turn.context_ids + turn.reply_ids
        if ids[: len(own)] == own:  # or that reply is trained in a row of its own
            text += rules.chat.decode(ids[shown:start]) + TRAINED.format(rules.chat.decode(turn.reply_ids))
            shown = len(own)
    return text


def _environment(setup: Setup, course: Course, findings: Findings) -> list[Episode]:
    data, traits = setup.data, setup.data.playground.train_pool.traits()
    needs_expert = bool(setup.config.phases.sft_epochs) and isinstance(data.options.demos, int)
    _say(f"Environment: {traits.name}")
    with _as_fault(findings), _as_warnings(findings):
        data.playground.name_long_prompts()
    # Files are kept apart whole. Training knows only the first tasks that seeds give, so there overlap is a
    # fault.
    with _as_warnings(findings):
        rules = replace(setup.rules, guard=guard_rows(traits, data.playground.val_pool.traits()))
    is_judged = bool(data.judging)
    if not (is_paid := is_judged or Hooks(plain_trainer(setup)).pay):
        data.playground.require_rewards("train", "val")
    training = Probe(data.playground.train_pool, rules, findings, "train", needs_expert, is_paid, is_judged)
    held_out = Probe(data.playground.val_pool, rules, findings, "val", False, is_paid, is_judged)
    for probe in (training, held_out):
        if any(own.has_user for own in data.playground.members(probe.split)):
            probe.pool.options = {WITHOUT_USER: True}
    for function in (tool["function"] for tool in traits.tools):
        findings.ok(f"Tool {function['name']}({', '.join(function['parameters'].get('properties', ()))})")
    episodes = training.examine()
    has_dagger, teacher = "dagger" in course.phases, data.playground.teacher
    try_detours(training, teaches=has_dagger and teacher.kind == "expert")
    with _as_fault(findings):
        if has_dagger:
            teacher.check(traits)
            try_the_teacher(teacher, training)
    with _as_fault(findings):
        try_the_users(data.playground, training, held_out)
    with _as_fault(findings):
        if data.judging and episodes:
            data.judging.check(data.playground.members("train", "val"))
            try_the_judge(data.judging, training)
    with _as_fault(findings):
        if data.playground.val_pool is not data.playground.train_pool:
            _say(f"\nHeld-out environment: {data.playground.val_pool.traits().name}")
            held_out.examine()
        if episodes:
            compare_splits(training, held_out)
    return episodes


def _demonstrations(setup: Setup, findings: Findings) -> list[Episode]:
    data, traits = setup.data, setup.data.playground.train_pool.traits()
    if not setup.config.phases.sft_epochs:
        return []
    if isinstance(data.options.demos, int):
        if not traits.expert:
            findings.fault("SFT has no demonstrations. Give data.demos a file, or set phases.sft_epochs=0.")
        return []
    with warnings.catch_warnings(action="ignore"):  # the environment's part has said it
        data.playground.guard_held_out_tasks(has_sft=True)
    with _as_warnings(findings):
        episodes = data.playground.demonstrations(data.seed)
    calls = sum(len(turn.tool_calls) for turn in turns_of(episodes))
    findings.ok(
        f"{data.options.demos} holds {len(episodes)} demonstrations{f', with {calls} calls' * bool(calls)}."
    )
    known = {tool["function"]["name"] for tool in traits.tools}
    if known and (
        others := {call["name"] for turn in turns_of(episodes) for call in turn.tool_calls} - known
    ):
        findings.warn(f"The demonstrations call {', '.join(sorted(others))}, which the environment lacks.")
    return episodes


def _lengths(episodes: list[Episode], rules: Rules, config: PreTrainedConfig, findings: Findings) -> None:
    limit, cut = rules.max_context_tokens, sum(episode.hit_context_limit for episode in episodes)
    longest = [max(len(turn.context_ids) for turn in episode.turns) for episode in episodes if episode.turns]
    if cut:
        (findings.fault if 2 * cut > len(episodes) else findings.warn)(
            f"{cut} of {len(episodes)} episodes do not fit data.max_context_tokens={limit}. Raise it, or set "
            "data.history_turns."
        )
    if not longest:
        return
    findings.ok(
        f"An episode's longest prompt has {statistics.median(longest):.0f} tokens in the median and "
        f"{max(longest)} at most. data.max_context_tokens is {limit}."
    )
    if replies := [len(turn.reply_ids) for turn in turns_of(episodes) if turn.action != IDLE_ACTION]:
        (findings.ok if max(replies) <= rules.max_reply_tokens else findings.warn)(
            f"The longest reply has {max(replies)} tokens. data.max_reply_tokens is {rules.max_reply_tokens}."
        )
    if limit > (positions := positions_of(config) or limit):
        (findings.fault if max(longest) > positions else findings.warn)(
            f"The model was made for {positions} tokens, fewer than data.max_context_tokens={limit}."
        )


def _teacher_is_sound(setup: Setup, findings: Findings) -> bool:
    faults = len(findings.faults)
    if plan := setup.agent.teacher_plan:
        with _as_fault(findings), _as_warnings(findings):
            plan.check(setup.data.options.max_context_tokens)
            findings.ok(f"model.teacher={setup.agent.options.teacher} has the policy's tokenizer.")
    return len(findings.faults) == faults


def _play(setup: Setup, course: Course, count: int, findings: Findings) -> str:
    """Returns what to do next."""
    config, checkpoint = setup.config, setup.config.checkpoint
    model = checkpoint.path if checkpoint else config.model.adapter or config.model.base_model
    _say(f"\nPlay: {model}, on training tasks at temperature {config.data.temperature:g}")
    setup.data.playground.close()
    rehearsal = rehearse(config, course, count)
    row = rehearsal.row
    taught = row.get("kl/teacher"), not row.get("policy/nothing_to_learn", 1) and not config.model.teacher
    outlook = Outlook(rehearsal.episodes["rl"], setup.rules, course.phases, course.first_epoch, *taught)
    for line in [*outlook.figures(), describe_duration(course, rehearsal.pace)]:
        findings.note(line)
    for line in _limits_of_the_estimate(setup, course, rehearsal) if course.phases else ():
        findings.note(line)
    is_fault, advice = outlook.advice()
    if is_fault:
        findings.fault(advice)
    return advice


def _limits_of_the_estimate(setup: Setup, course: Course, rehearsal: Rehearsal) -> Iterator[str]:
    data, trainer, pace = course.data, plain_trainer(setup), rehearsal.pace
    total = course.total(pace.stretched(rehearsal.stretch))
    if not math.isclose(total, course.total(pace), rel_tol=0.2):
        yield f"If SFT makes episodes as long as the demonstrations, it takes about {in_words(total)}."
    if len(rehearsal.episodes["rl"]) < (whole := min(data.episodes_in_play, data.episodes_per_epoch)):
        yield f"The run plays more episodes at once, which is quicker: --play={whole} times that."
    if "dagger" in course.phases and data.teacher != "expert":
        yield "data.teacher was not asked, so its time comes on top."
    if trainer.world_size > 1:
        yield f"That is on one device, and the run has {trainer.world_size}."
    if trainer.max_steps >= 0 or trainer.early_stopping_callback:
        yield "trainer.max_steps or EarlyStopping may end it sooner."


def _memory(setup: Setup, findings: Findings) -> None:
    agent, data, on_gpu = setup.agent, setup.data, setup.config.device.type == "cuda"
    # As large as float16, and known without a card.
    options = replace(agent.options, dtype="bfloat16") if agent.options.dtype == "auto" else agent.options
    card = torch.cuda.get_device_properties(setup.config.device).total_memory / GIB if on_gpu else None
    sizes = data.options.max_context_tokens, data.options.episodes_in_play
    parts = estimate_memory(
        agent.blueprint.config, options, agent.has_critic, *sizes, torch.device("cuda"), card
    )
    resident, rollout, update = (parts.base + parts.adapters) / GIB, parts.rollout / GIB, parts.update / GIB
    teacher = f"teacher {parts.teacher / GIB:.1f}, " * bool(parts.teacher)
    if isinstance(agent.sampler, VLLMSampler | VLLMServerSampler):
        rollout = getattr(agent.sampler, "gpu_memory_utilization", 0) * (card or 0)
    peak = resident + parts.teacher / GIB + max(rollout, update) + CUDA_CONTEXT_GIB
    text = (
        f"{peak:.1f} GiB at the peak: base {parts.base / GIB:.1f}, adapters and optimisers "
        f"{parts.adapters / GIB:.1f}, {teacher}the larger of rollout {rollout:.1f} and update {update:.1f}, "
        f"and {CUDA_CONTEXT_GIB} for CUDA."
    )
    if "auto" in (agent.options.activation_checkpointing, agent.options.micro_batch_tokens):
        text += " The update takes more where more is free."
    if card is None:
        findings.ok(text + " vLLM's share of the card comes on top." * isinstance(agent.sampler, VLLMSampler))
    elif peak <= card:
        findings.ok(f"{text} The card has {card:.1f}.")
    else:
        findings.warn(f"{text} The card has only {card:.1f}: see configs/hardware/.")


@contextmanager
def _as_fault(findings: Findings) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        findings.fault(str(error))


@contextmanager
def _as_warnings(findings: Findings) -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as warned:
        yield
    for warning in warned:
        findings.warn(str(warning.message))


def _say(text: str) -> None:
    print(printable(text), flush=True)
