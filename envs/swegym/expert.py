"""The gold patch, as the agent's own actions."""

import io
import shlex
from typing import Any

from envs.extras import import_extra
from envs.swegym.actions import Action, Bash, Create, Replace, Submit, View, parse
from envs.swegym.tasks import Task
from envs.swegym.tree import Tree
from envs.swegym.workspace import WorkspaceError

_SHORT_FILE_LINES, _MAX_CONTEXT_LINES = 40, 30


def plan(task: Task, tree: Tree, steps: int) -> list[Action]:
    """Undo other edits, look, edit and submit. What the editor cannot make in `steps`, `git apply` does."""
    try:
        edited = tree.edited(task.patched_paths)
    except WorkspaceError:  # the agent has destroyed the history, and with it the way back
        return []
    try:
        files = import_extra("unidiff", "swegym").PatchSet(task.patch)
        actions = _edits_left(files, tree, edited)
    except (ValueError, WorkspaceError):
        if edited and task.patched_paths.issuperset(edited) and tree.has(task.patch):
            return [Submit()]
        return [_apply(task.patch, tree, edited), Submit()]
    if len(actions) >= steps:
        actions = [action for action in actions if not isinstance(action, View)]
    if len(actions) >= steps or any(parse(str(action)) != action for action in actions):
        actions = [_apply(task.patch, tree, edited)]
    return [*actions, Submit()]


def _apply(patch: str, tree: Tree, edited: list[str]) -> Bash:
    apply = f"printf %s {shlex.quote(patch)} | git apply --whitespace=nowarn"
    return Bash(f"{tree.undoing(edited)} && {apply}" if edited else apply)


def _edits_left(files: Any, tree: Tree, edited: list[str]) -> list[Action]:
    """A file that is on its way to the patch goes on from there. Any other edit is undone."""
    if not files:
        raise ValueError("the patch names no file")
    actions: list[Action] = []
    stray = dict.fromkeys(edited)
    for file in files:
        read = tree.original if file.path in edited else tree.workspace.read
        text = "" if file.is_added_file else read(file.path).decode()
        edits, done = _edit(file, text), 0
        present = tree.present(file.path) if file.path in edited else None
        for count, edit in enumerate(edits, 1):
            if isinstance(edit, Create | Replace):
                text = edit.content if isinstance(edit, Create) else text.replace(edit.old, edit.new)
                done = count if text.encode() == present else done
        if done:
            del stray[file.path]
        actions += edits[done:]
    return [Bash(tree.undoing(list(stray))), *actions] if stray else actions


def _edit(file: Any, text: str) -> list[Action]:
    """Raises ValueError for a change that the editor cannot make."""
    if not file or file.is_rename or file.is_removed_file or "\n\\ No newline" in str(file):
        raise ValueError(file.path)
    if file.is_added_file:
        return [Create(file.path, "".join(line.value for line in file[0].target_lines()))]
    actions: list[Action] = []
    for hunk in file:
        old, new = _shortest_unique(hunk, text)
        first = text.count("\n", 0, text.index(old)) + 1
        if text.count("\n") > _SHORT_FILE_LINES:
            actions.append(View(file.path, max(1, first - 5), first + old.count("\n") + 5))
        elif not actions:
            actions.append(View(file.path))
        actions.append(Replace(file.path, old, new))
        text = text.replace(old, new)
    return actions


def _shortest_unique(hunk: Any, text: str) -> tuple[str, str]:
    """The hunk's old and new text, with as little context as finds it in `text`."""
    lines = io.StringIO(text).readlines()
    old = [line.value for line in hunk.source_lines()]
    new = [line.value for line in hunk.target_lines()]
    places = (index for index in range(len(lines)) if lines[index : index + len(old)] == old)
    place = min(places, key=lambda index: abs(index + 1 - hunk.target_start))  # ValueError if none
    changed = [index for index, line in enumerate(hunk) if line.is_added or line.is_removed]
    before, after = changed[0], len(old) + hunk.added - changed[-1] - 1
    start, end = place + before, place + len(old) - after
    for context in range(_MAX_CONTEXT_LINES):
        above, below = lines[max(0, start - context) : start], lines[end : end + context]
        found = "".join([*above, *lines[start:end], *below])
        put = "".join([*above, *new[before : len(new) - after], *below])
        if put:  # whole lines for whole lines, so the last line break can stay where it is
            found, put = found.removesuffix("\n"), put.removesuffix("\n")
        if found.strip() and text.count(found) == 1:
            return found, put
    raise ValueError("the hunk has no single place")
