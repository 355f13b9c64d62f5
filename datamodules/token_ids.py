"""Prompts that hold only the tokens which they add to an earlier one."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


def shared_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many leading tokens two sequences have in common."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return bisect_left(range(shorter), True, key=lambda last: first[: last + 1] != second[: last + 1])


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Extension:
    """The first `shared` ids of `earlier`, and then `own`."""

    own: list[int]
    earlier: "Extension | None" = None
    shared: int = 0

    def ids(self) -> list[int]:
        parts, link, length = [], self, self.shared + len(self.own)
        while length:
            if length > link.shared:
                parts.append(link.own[: length - link.shared])
                length = link.shared
            link = link.earlier or link
        ids: list[int] = []
        for part in reversed(parts):
            ids += part
        return ids

    def after(self, earlier: "Extension") -> "Extension":
        ids = self.ids()
        shared = shared_prefix(earlier.ids(), ids)
        return Extension(ids[shared:], earlier, shared)


class _WrittenBack(list[int]):
    """A fresh list of its holder's ids. Changing it in place changes theirs, as if it were their own."""

    def __init__(self, holder: Any) -> None:
        super().__init__(holder._extension.ids())
        self._holder = holder

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _writing_back(change: Callable[..., Any]) -> Callable[..., Any]:
    def changed(ids: _WrittenBack, *args: Any, **kwargs: Any) -> Any:
        result = change(ids, *args, **kwargs)
        ids._holder._extension = Extension(list(ids))
        return result

    return changed


for _name in (
    "__setitem__",
    "__delitem__",
    "append",
    "extend",
    "insert",
    "pop",
    "remove",
    "clear",
    "reverse",
    "sort",
):
    setattr(_WrittenBack, _name, _writing_back(getattr(list, _name)))


class StoredAsExtension:
    """A dataclass field that reads and writes as a list of ids."""

    def __get__(self, holder: Any, kind: Any = None) -> list[int]:
        if holder is None:
            raise AttributeError("It has no default.")
        return _WrittenBack(holder)

    def __set__(self, holder: Any, ids: list[int]) -> None:
        holder._extension = Extension(list(ids))
