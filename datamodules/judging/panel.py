"""Puts cases to the judge: many at a time, again if it fails, and none twice."""

import copy
import json
import math
import reprlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.chat.transcript import digest
from datamodules.ledger import Ledger
from datamodules.playing.seat import FIRST_WAIT
from envs.awaiting import started
from envs.checking import MAX_REWARD, as_number
from envs.errors import EnvFault, UserError, describe_fault, outage_in
from envs.judge import Judge, Ranking, Unreadable
from envs.messages import Message
from envs.tasks.functions import function_of, resolved

AT_ONCE, TRIES = 16, 3
MAX_REASON_CHARS = 2000


@dataclass(frozen=True)
class Case:
    task: dict[str, Any]
    conversations: list[list[Message]]


class Panel:
    """
    Args:
        judge: An `envs.Judge`, a function, or a function's import path.
        max_failure_rate: A larger share of cases with no verdict stops the run.
        outage_timeout: Seconds for which a case is put again through an `envs.Outage`.
    """

    def __init__(self, judge: Any, max_failure_rate: float, outage_timeout: float) -> None:
        if isinstance(resolved(judge, "data.judge"), type):
            raise UserError(
                f"data.judge={judge} is a class. envs.Judge needs data.judge.url, data.judge.model and "
                "data.judge.rubric. Any other judge is a function."
            )
        self._judge = function_of(judge, "data.judge", "task", "conversations")
        self.hosted = self._judge if isinstance(self._judge, Judge) else None
        self._rate, self._outage_timeout = max_failure_rate, outage_timeout
        self.ledger, self.usage = Ledger(), Counter[str]()
        self.version = ""  # a digest of the judge's code and settings, so that an edit makes it another
        self.was_working = False  # it gave a verdict the last time that it was asked

    def rank(
        self, cases: Sequence[Case], progress: Callable[[float, int], None] = lambda done, total: None
    ) -> list[Ranking | str]:
        """For each case its ranking, or why it has none."""
        keys, known = list(map(self._key, cases)), self.ledger.answers
        distinct, unpaid = dict(zip(keys, cases, strict=True)), self.ledger.unpaid(keys)
        self.ledger.afford(keys, sys.maxsize)
        faults = self._insist(
            {key: distinct[key] for key in distinct if key not in known}, len(distinct), progress
        )
        if faults:
            rank_zero_warn(
                f"The judge gave no verdict in {len(faults)} of {len(distinct)} cases. The first: "
                f"{next(iter(faults.values()))!r}"
            )
        self.was_working = len(faults) < len(distinct) if distinct else self.was_working
        for key in unpaid - faults.keys():
            self.usage.update(known[key]["usage"])
        return [faults[key] if key in faults else Ranking(**known[key]) for key in keys]

    def rank_once(self, case: Case) -> Ranking:
        """With no second try, and nothing stored."""
        [(_, call)] = self._calls({"": case})
        return _checked(call.result(), len(case.conversations))

    def close(self) -> None:
        if self.hosted:
            self.hosted.close()

    def _key(self, case: Case) -> str:
        asked = [self.version, self.hosted and self.hosted.identity, case.task, case.conversations]
        return digest("judge", json.dumps(asked, default=str)).hex()

    def _insist(
        self, left: dict[str, Case], total: int, progress: Callable[[float, int], None]
    ) -> dict[str, str]:
        """Verdicts go into the ledger. Returns the faults."""
        tries, faults, down_since = Counter[str](), dict[str, str](), math.inf
        while left:
            again, pause = dict[str, Case](), 0.0
            for done, (key, call) in enumerate(self._calls(left), start=1):
                try:
                    self.ledger.add(key, asdict(_checked(call.result(), len(left[key].conversations))))
                except UserError:
                    raise
                except (Exception, SystemExit) as error:
                    self.usage.update(error.usage if isinstance(error, Unreadable) else {})
                    tries[key] += 1
                    if outage_in(error):
                        down_since = min(down_since, now := time.monotonic())
                        time_left = self._outage_timeout - (now - down_since)
                        pause = max(0, min(max(now - down_since, FIRST_WAIT), time_left))
                        tries[key] = tries[key] - 1 if time_left > 0 else TRIES
                    if tries[key] < TRIES:
                        again[key] = left[key]
                    else:
                        faults[key] = describe_fault(error)
                        self._stop_at(faults, total)
                progress(total - len(left) + done - len(again), total)
            time.sleep(pause)
            left = again
        return faults

    def _calls(self, cases: dict[str, Case]) -> Iterator[tuple[str, Future[Any]]]:
        """As they finish. A function that is not async runs in this thread, one case after another."""
        is_plain = type(self._judge).__call__ is Judge.__call__  # a subclass may score in its own way
        ask = self.hosted.rank if self.hosted and is_plain else self._judge
        waiting, running = list(cases)[::-1], dict[Future[Any], str]()
        try:
            while waiting or running:
                if waiting and len(running) < AT_ONCE:
                    case = copy.deepcopy(cases[key := waiting.pop()])
                    running[started(partial(ask, case.task, case.conversations))] = key
                is_full = not waiting or len(running) == AT_ONCE
                for call in wait(running, None if is_full else 0, FIRST_COMPLETED).done:
                    yield running.pop(call), call
        finally:
            for call in running:
                call.cancel()

    def _stop_at(self, faults: dict[str, str], total: int) -> None:
        """A single case is given the benefit of the doubt once."""
        has_stopped_working = len(faults) == total and self._rate < 1 and (total > 1 or not self.was_working)
        if has_stopped_working or len(faults) > math.ceil(self._rate * total):
            raise UserError(
                f"The judge gave no verdict in {len(faults)} of {total} cases, more than "
                f"data.max_failure_rate={self._rate:g} allows. The first: {next(iter(faults.values()))!r}"
            )


def _checked(returned: Any, count: int) -> Ranking:
    """A function gives each conversation a number, or a dict with `score` and `reason`."""
    if not isinstance(returned, Ranking):
        given = returned.tolist() if hasattr(returned, "tolist") else returned
        items = given if isinstance(given, list | tuple) else ()
        verdicts = [one if isinstance(one, Mapping) else {"score": one} for one in items]
        scores = [as_number(one.get("score")) for one in verdicts]
        if len(scores) != count or not all(abs(score) <= MAX_REWARD for score in scores):
            raise EnvFault(f"It must return a list of {count} finite numbers, not {reprlib.repr(given)}")
        returned = Ranking(scores, [str(one.get("reason", "")) for one in verdicts], [False] * count)
    returned.reasons = [reason[:MAX_REASON_CHARS] for reason in returned.reasons]
    return returned
