"""A run's content: a digest for each option that names a file, a folder, the user's code or a variable."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from datamodules.hooks import RolloutCallback
from envs.errors import UserError
from envs.tasks.rows import stamp_of
from recipe.config.options_tree import Place, leaves, words_of
from recipe.config.secret_places import is_prose
from recipe.config.variables import concealed, expanded, nameless, without_secrets
from recipe.runs.code_digests import digest_of_code, files_of, with_imports
from recipe.runs.measured import JUDGE, PAYERS, digest, settings_of
from recipe.runs.object_digests import Description

_SECTIONS = ("data.", "model.", "advantages.", "trainer.callbacks")
# At the start of an option's name, these mean a place that is written to.
_WRITTEN = {"out", "output", "log", "logfile", "cache", "save", "tmp", "temp", "scratch", "trace", "dump"}
_WRITTEN |= {"workdir", "workspace", "dirpath", "cwd"}
_NOT_READ = ("adapter_dir", "server_adapter_dir", "python_env", "default_root_dir")
_NO_CONTENT = {"__pycache__", ".git", ".cache", ".ipynb_checkpoints", ".venv", ".DS_Store", ".locks"}
_MARKS_OF_RESULTS = (
    {"config.yaml", "metrics.csv"},
    {"config.yaml", "content.json"},
    {"results.csv", "report.html"},
)
_INPUTS = ("train", "val", "test", "demos", "tasks", "games", "catalogue", "adapter", "teacher")


class Content:
    """`digests` is by the option's dotted name. A file's path and time are no part of its digest.

    Args:
        config: The options, in which a secret is either typed out or referred to.
        objects: Those that a Python call gave in place of options.
        stamps: Files' hashes by path, which several settings of a study may share.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        objects: Mapping[str, Any] | None = None,
        stamps: dict[Path, str] | None = None,
    ) -> None:
        self.digests: dict[str, str] = {}
        self.files: dict[str, list[Path]] = {}
        self._stamps = {} if stamps is None else stamps
        trainer = {key: config["trainer"].get(key) for key in ("callbacks", "default_root_dir")}
        given = {name: config[name] for name in ("data", "model", "advantages")} | {"trainer": trainer}
        values = list(leaves(expanded(given)))
        written = (_existing(text) for place, text in values if _is_written(place, text))
        self._written = {path.resolve() for path in written if path}
        for (place, text), (_, stored) in zip(values, leaves(concealed(given)), strict=True):
            if isinstance(text, str) and place.name.startswith(_SECTIONS):
                self._add(place, text, stored)
        for name, value in expanded(dict(objects or {})).items():
            if name in ("data.env", "data.val_env"):
                self.digests[name] = self._of_object(name, value, with_state=True)
        if judge := (objects or {}).get("data.judge"):
            self.digests[JUDGE] = self._of_object("data.judge", judge, with_state=False)
        elif judge := config["data"].get("judge"):
            self.digests[JUDGE] = digest(settings_of(concealed({"data": {"judge": judge}}), self.digests))
        self._add_payers(trainer["callbacks"], (objects or {}).get("trainer.callbacks", []))

    def is_only_read(self, name: str) -> bool:
        """Any other file may be one that the user's code writes."""
        files = self.files.get(name, [])
        return name.rpartition(".")[2] in _INPUTS or all(file.suffix == ".py" for file in files)

    def _add(self, place: Place, text: str, stored: str) -> None:
        if found := self._named_by(place, text):
            self.digests[place.name], self.files[place.name] = found
        elif (setting := without_secrets(place, stored, text)) != nameless(place, stored):
            # Slow, because it may be a secret that nothing marks as one.
            self.digests[place.name] = hashlib.scrypt(
                os.fsencode(setting), salt=b"content", n=2**14, r=8, p=1, dklen=8
            ).hex()

    def _add_payers(self, specs: Any, instances: list[Any]) -> None:
        payers, files = (
            [self._of_object(PAYERS, one, with_state=False) for one in instances if pays(one)],
            [],
        )
        for number, spec in enumerate(specs) if isinstance(specs, list) else [("", specs)] * bool(specs):
            if pays(resolve_name(spec["class_path"])):
                name = f"trainer.callbacks.{number}".rstrip(".")
                own = concealed({name: spec})
                settings = settings_of(own, self.digests)
                payers.append(digest({key.removeprefix(name): value for key, value in settings.items()}))
                files += [file for place, _ in leaves(own) for file in self.files.get(place.name, ())]
        if payers:
            self.digests[PAYERS], self.files[PAYERS] = digest(payers), files

    def _of_object(self, name: str, value: Any, with_state: bool) -> str:
        def of_text(place: Place, text: str) -> str:
            found = self._named_by(place, text)
            return (
                found[0] if found else "" if _is_written(place, text) else without_secrets(place, text, text)
            )

        return digest(
            list(Description(of_text, with_state).facts(value, Place((*name.split("."), "init_args"))))
        )

    def _named_by(self, place: Place, text: str) -> tuple[str, list[Path]] | None:
        key = place.keys[-1]
        if _is_written(place, text) or (is_prose(place, text) and not re.search(r"\w", text)):
            return None
        start = (place.sibling("cwd") if key in ("command", "args") else None) or ""
        path = _existing(re.sub(r"^--[\w-]+=", "", text), start)
        try:
            if path and path.is_file():
                return self._of_file(path) if key != "command" or _is_a_script(path) else None
            may_be_code = re.search("[.:]", text) or key in ("module", "args")
            if may_be_code and (files := with_imports(files_of(text))):
                return digest([text, digest_of_code(files)]), files
            name = text if path else re.split("[:@]", text)[0]  # a dataset's config and split may follow
            folder = path or _existing(name)
            if (
                folder and folder.is_dir() and key != "args"
            ):  # one that a server is given is for it to work in
                files = list(self._files_in(folder))
                stamps = [(file.relative_to(folder), self._stamp(file)) for file in files]
                return digest([text.removeprefix(name), stamps]), files
        except OSError as error:
            raise UserError(f"Cannot read what {place.name} names: {error}") from error
        return None

    def _of_file(self, file: Path) -> tuple[str, list[Path]]:
        if file.suffix == ".py":
            return digest_of_code(files := with_imports([file.resolve()])), files
        return self._stamp(file), [file]

    def _files_in(self, top: Path) -> Iterator[Path]:
        visited = set()
        for folder, folders, files in os.walk(top, followlinks=True):
            real = Path(folder).resolve()
            is_results = any(marks <= {*files} for marks in _MARKS_OF_RESULTS)
            if real in visited or (Path(folder) != top and (real in self._written or is_results)):
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted({*folders} - _NO_CONTENT)
            for name in sorted({*files} - _NO_CONTENT):
                if (real / name).is_file() and real / name not in self._written:
                    yield Path(folder, name)

    def _stamp(self, file: Path) -> str:
        if file not in self._stamps:
            self._stamps[file] = stamp_of(str(file))
        return self._stamps[file]


def _existing(text: str, start: str = "") -> Path | None:
    try:
        path = Path(start).expanduser() / Path(text).expanduser()
        return path if text.strip("/") and path.exists() else None
    except (OSError, ValueError, RuntimeError):  # most texts are no path
        return None


def _is_a_script(file: Path) -> bool:
    """And not its interpreter."""
    with file.open("rb") as opened:
        return opened.read(2) == b"#!"


def _is_written(place: Place, text: Any) -> bool:
    name = place.after if isinstance(place.after, str) and place.after.startswith("-") else place.keys[-1]
    words = words_of(name)
    return isinstance(text, str) and (
        name in _NOT_READ or not _WRITTEN.isdisjoint((words[0], "".join(words[:2]))) or words[-1] == "cache"
    )


def pays(callback: Any) -> bool:
    kind = callback if isinstance(callback, type) else type(callback)
    return (
        issubclass(kind, RolloutCallback)
        and kind.on_episodes_played is not RolloutCallback.on_episodes_played
    )
