"""The agent's tree beside the commit that it started from. Nothing here changes either."""

import os
import shlex
from dataclasses import dataclass

from envs.swegym.changes import changed_paths, counted
from envs.swegym.workspace import Entry, Workspace, WorkspaceError

_DIFFERING = 'git --no-optional-locks diff --name-only --no-renames -z "$1" --'


@dataclass(frozen=True)
class Tree:
    workspace: Workspace
    start: dict[str, Entry]
    commit: str

    def edited(self, gold: frozenset[str]) -> list[str]:
        """The paths that count in grading, and whose content is not what it was."""
        touched = counted(changed_paths(self.start, self.workspace.listing()), self.start, gold)
        if not touched:
            return []
        differing = set(map(os.fsdecode, self.workspace.chore(_DIFFERING, self.commit).split(b"\0")))
        return [path for path in touched if path in differing or path not in self.start]

    def original(self, path: str) -> bytes:
        return self.workspace.chore('git cat-file blob "$1:$2"', self.commit, path)

    def present(self, path: str) -> bytes | None:
        try:
            return self.workspace.read(path)
        except WorkspaceError:
            return None

    def has(self, patch: str) -> bool:
        try:
            self.workspace.chore("git apply --reverse --check", stdin=patch.encode())
        except WorkspaceError:
            return False
        return True

    def undoing(self, paths: list[str]) -> str:
        """A shell command that makes them what they were."""
        old, new = ([path for path in paths if (path in self.start) == was] for was in (True, False))
        head = self.workspace.chore("git rev-parse HEAD; true").decode(errors="replace").strip()
        restore = ["git", "checkout", "HEAD" if head == self.commit else self.commit[:12], "--", *old]
        return " && ".join(map(shlex.join, [["rm", "--", *new]] * bool(new) + [restore] * bool(old)))
