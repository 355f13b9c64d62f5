"""A task's tree inside a sandbox.

Every read and write is a command in the sandbox. The host never opens a path that the agent could have
changed, so no link leads out and no git hook or configuration of the agent's runs outside.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from envs.errors import Outage
from envs.swegym.process import Result
from envs.swegym.tasks import Task

ROOT = "/testbed"
MAX_FILE_BYTES = 2**23
MAX_LISTING_BYTES = 2**26
CHORE_TIMEOUT = 300.0

# The official images keep later commits in .git. The last release's tag stays: some builds read it.
_ONE_COMMIT = """
set -e
tag=$(git describe --tags --abbrev=0 2>/dev/null || true)
find . -name .git -prune -exec rm -rf {} +
git -c init.defaultBranch=main init -q --template=
printf '[user]\\nname=agent\\nemail=agent@localhost\\n[gc]\\nauto=0\\n' >> .git/config
git -c core.compression=0 add -A
export GIT_AUTHOR_DATE=2000-01-01T00:00:00Z GIT_COMMITTER_DATE=2000-01-01T00:00:00Z
git commit -q --allow-empty -m Start
[ -z "$tag" ] || git tag "$tag"
git rev-parse HEAD
"""
_READ = '[ -f "$1" ] || { echo "No such file."; exit 1; }; head -c "$2" -- "$1"'
_WRITE = """
[ -f "$1" ] || [ ! -e "$1" ] || { echo "Not a regular file."; exit 1; }
mkdir -p -- "$(dirname -- "$1")" && cat > "$1"
"""
_LIST = r"find . -mindepth 1 -name .git -prune -o ! -type d -printf '%y %s,%C@ %P\0' 2>/dev/null"


class WorkspaceError(RuntimeError):
    """A command that the environment itself ran in the sandbox failed."""


@contextmanager
def preparing(task: Task) -> Iterator[None]:
    """Around work on a tree that the agent has not touched, whose failure cannot be the agent's."""
    try:
        yield
    except WorkspaceError as error:
        raise Outage(f"SWEGym cannot prepare {task.id}: {error}") from error


class Entry(NamedTuple):
    is_file: bool
    stamp: bytes  # changes when the content does


class Workspace(ABC):
    activate = ""
    """Shell lines that put the task's Python on the path."""

    @abstractmethod
    def run(self, script: str, *args: str, stdin: bytes = b"", timeout: float, limit: int) -> Result:
        """Run a bash script in the tree's root."""

    @abstractmethod
    def close(self) -> None: ...

    def chore(self, script: str, *args: str, stdin: bytes = b"") -> bytes:
        """The output of a script that has to succeed."""
        result = self.run(script, *args, stdin=stdin, timeout=CHORE_TIMEOUT, limit=MAX_LISTING_BYTES)
        if not result.ok:
            raise WorkspaceError(result.text[-1000:] or f"Exit status {result.status}.")
        return result.output

    def forget_history(self) -> str:
        """Returns the one commit that is left."""
        return self.chore(_ONE_COMMIT).split()[-1].decode()

    def read(self, path: str) -> bytes:
        content = self.chore(_READ, path, str(MAX_FILE_BYTES + 1))
        if len(content) > MAX_FILE_BYTES:
            raise WorkspaceError(f"The file is over {MAX_FILE_BYTES // 2**20} MiB.")
        return content

    def write(self, path: str, content: bytes) -> None:
        self.chore(_WRITE, path, stdin=content)

    def listing(self) -> dict[str, Entry]:
        """Everything but folders and git's own files."""
        # An unreadable folder fails `find`, and only hides its own files.
        records = self.chore(f"{_LIST}; true").split(b"\0")
        fields = (record.split(b" ", 2) for record in records if record.count(b" ") >= 2)
        return {os.fsdecode(path): Entry(kind == b"f", stamp) for kind, stamp, path in fields}


class Sandbox(Protocol):
    def open(self, task: Task) -> Workspace:
        """A new copy of the task's tree."""
