"""Answers that cost money, kept so that none is paid for twice."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any


class Ledger:
    """By the digest of each question. A run's folder stores the answers as they come, so a crash loses none.

    What the run has spent is in its checkpoint, and counts a stored answer like a new one. So a resume
    chooses the same questions, however many answers it finds.
    """

    def __init__(self) -> None:
        self.answers: dict[str, Any] = {}
        self.spent, self._asked = 0, set[str]()
        self._store: Callable[[str, Any], None] = lambda key, answer: None

    def keep_with(self, stored: Mapping[str, Any], store: Callable[[str, Any], None]) -> None:
        self.answers, self._store = dict(stored), store

    def unpaid(self, keys: Iterable[str]) -> set[str]:
        """Those that `afford` would count."""
        return {key for key in keys if not (key in self._asked and key in self.answers)}

    def afford(self, keys: Iterable[str], most: int) -> list[str]:
        """Those that were asked before, and the first of the others until `most` are spent in all."""
        afforded = []
        for key in dict.fromkeys(keys):
            is_free = key in self._asked and key in self.answers
            if is_free or self.spent < most:
                self.spent += not is_free
                afforded.append(key)
        self._asked.update(afforded)
        return afforded

    def add(self, key: str, answer: Any) -> None:
        self.answers[key] = answer
        self._store(key, answer)

    def state_dict(self) -> dict[str, Any]:
        return {"spent": self.spent, "asked": sorted(self._asked)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.spent, self._asked = state["spent"], set(state["asked"])
