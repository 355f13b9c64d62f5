"""For `check`: one call each to the judge, the simulated user and a hosted teacher."""

from dataclasses import replace

from datamodules.demos.teacher import Teacher
from datamodules.judging.judging import Judging
from datamodules.judging.matches import task_of
from datamodules.judging.panel import Case
from datamodules.playground import Playground
from datamodules.playing.game import Game
from datamodules.playing.task import Task
from datamodules.tasks.held_out import FIRST_SEEDS
from envs.awaiting import awaited
from envs.errors import EnvFault, UserError, describe_fault
from envs.hosted import Hosted
from envs.hosted_wire import flaw_in
from recipe.analysis.probe import Probe, Scripted

GREETING = "Hello. How can I help you?"
SEEDS_TRIED = 100  # for one that gives a mixture's member


def try_the_judge(judging: Judging, probe: Probe) -> None:
    episodes = [probe.play(0, player).episode for player in (Scripted(GREETING), Scripted())]
    try:
        ranking = judging.panel.rank_once(
            Case(task_of(episodes[0]), [judging.entrant(one).messages for one in episodes])
        )
    except (Exception, SystemExit) as error:
        raise UserError(f"The judge failed: {describe_fault(error)}") from error
    reason = f" Its first reason: {ranking.reasons[0]!r:.200}" * bool(ranking.reasons[0])
    probe.findings.ok(
        f"The judge gave two scripted episodes {ranking.scores[0]:g} and {ranking.scores[1]:g}.{reason}"
    )


def try_the_users(playground: Playground, training: Probe, held_out: Probe) -> None:
    playground.connect_users("train", "val")
    for probe in (training, *[held_out] * (held_out.pool is not training.pool)):
        traits, first = probe.pool.traits(), FIRST_SEEDS[probe.split]
        for prefix in (prefix for prefix, own in traits.leaves() if own.has_user):
            tasks = (traits.task_at(probe.split, first + index)[1] or "/" for index in range(SEEDS_TRIED))
            if (
                index := next((n for n, task in enumerate(tasks) if task.startswith(prefix)), None)
            ) is not None:
                _try_a_user(replace(probe, rules=replace(probe.rules, max_turns=1)), index)


def _try_a_user(probe: Probe, index: int) -> None:
    muted, probe.pool.options = probe.pool.options, {}
    try:
        episode = probe.play(index, Scripted(GREETING)).episode
    finally:
        probe.pool.options = muted
    if episode.error:
        probe.findings.fault(episode.error)
    elif episode.end == "terminated":
        probe.findings.ok(f"The simulated user ended the episode at {GREETING!r}")
    else:
        probe.findings.ok(f"The simulated user answered {GREETING!r} with {episode.final_observation!r:.200}")


def try_the_teacher(teacher: Teacher, probe: Probe) -> None:
    if not isinstance(teacher.source, Hosted):
        return
    game = Game(probe.pool, Task(probe.split, FIRST_SEEDS[probe.split], 0), probe.rules)
    game.settle()
    game.leave()
    if game.over:  # which has been reported
        return
    try:
        answer = awaited(teacher.source.answer(game.conversation.shown()))
    except EnvFault as fault:
        raise UserError(f"The teacher failed: {fault}") from fault
    if flaw := flaw_in(answer):
        probe.findings.warn(f"The teacher's reply {flaw}.")
    else:
        probe.findings.ok(f"The teacher replied {answer.get('content') or answer.get('tool_calls')!r:.200}")
