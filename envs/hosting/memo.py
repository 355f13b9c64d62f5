"""What an environment's first worker works out, kept for all the later ones."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

known: dict[str, Any] | None = None  # None outside a worker
needed_once: set[str] = set()  # modules that later workers have no use for
_asked: Counter[str] = Counter()


def once(key: str, compute: Callable[[], Result]) -> Result:
    """It saves the work, and keeps a run on one answer when a file changes overnight."""
    if known is None:
        return compute()
    _asked[key] += 1  # two members of a mixture may look alike
    key = f"{key} {_asked[key]}"
    if key not in known:
        before = set(sys.modules)
        known[key] = compute()
        needed_once.update(sys.modules.keys() - before)
    return known[key]
