"""Answers that cost money, kept so that none is paid for twice."""

from collections.abc import Callable, Mapping
from typing import Any


class Ledger:
    """By the digest of each question. A run's folder stores them as they come, so a crash loses none."""

    def __init__(self) -> None:
        self.answers: dict[str, Any] = {}
        self._store: Callable[[str, Any], None] = lambda key, answer: None

    def keep_with(self, stored: Mapping[str, Any], store: Callable[[str, Any], None]) -> None:
        self.answers, self._store = dict(stored), store

    def add(self, key: str, answer: Any) -> None:
        self.answers[key] = answer
        self._store(key, answer)
