"""Where a study's runs live. A folder's name ends in a digest of their options and content."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envs.errors import UserError
from recipe.analysis.results import SFT_STEPS_LEFT, VALIDATION_CHANGED, Row
from recipe.config.arguments import config_text
from recipe.config.variables import concealed
from recipe.runs.files import copy_file, replacing
from recipe.runs.folder import StoredRun
from recipe.runs.measured import Digests, digest, held_out_settings, leaves_out_failures
from recipe.study.spec import Options, with_overlays_read

LOG = "log.txt"
# Options that change neither SFT nor its validations. Any other option gives a run its own SFT.
AFTER_SFT = (
    *("advantages", "kl", "phases.critic_warmup_epochs", "trainer.max_epochs"),
    *(
        "phases.dagger_epochs",
        "data.teacher",
        "data.max_labels",
        "data.dagger_replays",
        "model.dagger_lr",
        "model.teacher",
    ),
    *(
        "model.level",
        "model.clip_level",
        "model.objective",
        "model.clip",
        "model.value_clip",
        "model.entropy_coef",
    ),
    *("model.stop_kl", "model.loss_divisor", "model.lr", "model.anneal_lr", "model.importance_cap"),
    *(
        "model.critic_lr",
        "model.critic_layers",
        "model.critic_memory",
        "model.critic",
        "model.skip_flat_groups",
    ),
    *("data.episodes_per_epoch", "data.group_size", "data.passes", "data.reward_density", "data.strategy"),
)
# Likewise, once the second option no longer falls back on the first.
AFTER_SFT_GIVEN = {
    "data.minibatch_size": "data.sft_minibatch_size",
    "data.temperature": "data.val_temperature",
}
_COSMETIC = (
    "seed_everything",
    "trainer.default_root_dir",
    "trainer.enable_progress_bar",
    "code_folders",
    "variables",
)


@dataclass(frozen=True)
class Resolved:
    config: dict[str, Any]
    chosen: dict[str, Any]  # without the defaults, so that a later release's new options change no digest
    content: Digests = field(default_factory=dict)
    tested: dict[str, Digests] = field(default_factory=dict)  # what each test plays, by `test_key`
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # those typed out, by their variables


@dataclass(frozen=True)
class Run:
    name: str
    key: str
    store: "Store"
    config: dict[str, Any]
    sft: "Run | None" = None  # the run whose checkpoint this one starts from
    content: Digests = field(default_factory=dict)
    tested: dict[str, Digests] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def folder(self) -> Path:
        words = "-".join(re.findall(r"[a-z0-9_.]+", self.name.lower()))[-100:].lstrip(".-")
        return self.store.known.setdefault(self.key, self.store.folder / f"{words}-{self.key}")

    @property
    def stored(self) -> StoredRun:
        return StoredRun(self.folder)

    @property
    def finished(self) -> bool:
        """`trainer.max_time` may end a run, but not its SFT, whose score would pass for the whole one's."""
        last = self.stored.rows()[-1:] if self.stored.stopped.is_file() else []
        return self.stored.adapter.is_dir() and not any(SFT_STEPS_LEFT in row for row in last)

    @property
    def diverged(self) -> bool:
        return self.stored.diverged.is_file()

    def create(self) -> None:
        """Make the folder, so that `fit --ckpt_path FOLDER` starts the run, as it would resume it."""
        if self.stored.exists:
            return
        if self.sft and not self.sft.stored.last.is_file():
            raise UserError(f"{self.sft.folder} has lost its checkpoint. Delete it, and its SFT runs again.")
        with replacing(self.folder) as partial:
            partial.mkdir()
            new = StoredRun(partial)
            if self.sft:
                new.take_history(self.sft.stored, self.config["phases"]["sft_epochs"] - 1)
                copy_file(self.sft.stored.last, new.last)
            if self.config["data"]["teacher"] != "expert":  # all runs draw on what it has said
                new.answers.symlink_to(Path("..", new.answers.name))
            for planned in (False, True):
                new.write_digests(self.content, planned)
            new.config_file.write_text(config_text(self.config), encoding="utf-8")

    def test_folder(self, options: Options) -> Path:
        return self.folder / "tests" / test_key(options)

    def test_row(self, options: Options) -> Row | None:
        """The latest that was played on the present content."""
        wanted = self.tested.get(test_key(options), {})
        for test in map(StoredRun, sorted(self.test_folder(options).glob("*/"), reverse=True)):
            played, rows = test.digests(), test.rows()
            stands = played is not None or not leaves_out_failures(rows)
            if rows and stands and wanted.items() <= (played or {}).items():
                return rows[-1]
        return None


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.known: dict[str, Path] = {}
        self.look()

    def look(self) -> None:
        """Another study may have made a run, under its own name for it."""
        self.known.update({path.name.rpartition("-")[2]: path for path in self.folder.glob("[!.]*-*")})

    def run(self, label: str, resolved: Resolved, seed: int) -> Run:
        def named(label: str) -> str:
            return ", ".join(filter(None, (label, f"seed {seed}")))

        config = _with(resolved.config, trainer={"enable_progress_bar": False})  # its output is a file
        config["seed_everything"] = seed
        chosen = {name: value for name, value in resolved.chosen.items() if name not in _COSMETIC}
        sft, sft_epochs = None, config["phases"]["sft_epochs"]
        if 0 < sft_epochs <= (config["trainer"]["max_epochs"] or 0):
            # A wrong value of these would fail the SFT, and so every run that shares it.
            neutral = _with(
                config,
                trainer={"max_epochs": sft_epochs},
                model={
                    "critic_layers": None,
                    "critic_memory": None,
                    "critic": None,
                    "skip_flat_groups": False,
                    "teacher": None,
                },
                phases={"dagger_epochs": 0},
                advantages={"estimator": "gae"} if config["advantages"]["estimator"] == "none" else {},
                data={"reward_density": "per_turn"},
            )
            content = sft_options(resolved.content)
            key = self._key({"sft": sft_options(chosen), "seed": seed}, content)
            sft = Run(named("SFT"), key, self, neutral, None, content, resolved.tested, resolved.secrets)
        key = self._key({"run": chosen, "seed": seed}, resolved.content)
        return Run(named(label), key, self, config, sft, resolved.content, resolved.tested, resolved.secrets)

    def _key(self, options: dict[str, Any], content: Digests) -> str:
        """A run that names no content has the key that release 0.1 gave it, unless that run cannot stand."""
        plain, full = digest(options), digest(options | {"content": content})
        if content or full in self.known:
            return full
        if not (folder := self.known.get(plain)):
            return plain
        rows, is_older = (run := StoredRun(folder)).rows(), not run.content_file.is_file()
        is_void = any(VALIDATION_CHANGED in row for row in rows) or (is_older and leaves_out_failures(rows))
        return full if is_void else plain

    def without_digests(self) -> set[str]:
        """The keys of release 0.1's runs."""
        runs = {key: StoredRun(folder) for key, folder in self.known.items()}
        return {key for key, run in runs.items() if run.exists and not run.content_file.is_file()}


def scoring_of(config: dict[str, Any], content: Digests | None = None) -> str:
    """Equal for the runs whose validation returns compare."""
    data = config["data"]
    tasks = data.get("val_episodes", 0) // data.get("val_group_size", 1)
    settings = held_out_settings(config, content or {})
    return digest([settings, tasks, data["format_penalty"], data["context_penalty"]])


def test_key(options: Options) -> str:
    return digest(concealed(with_overlays_read(options)))


def sft_options(chosen: dict[str, Any]) -> dict[str, Any]:
    later = {*AFTER_SFT, *(name for name, own in AFTER_SFT_GIVEN.items() if chosen.get(own) is not None)}
    prefixes = tuple(f"{name}." for name in later)
    return {name: value for name, value in chosen.items() if not f"{name}.".startswith(prefixes)}


def _with(config: dict[str, Any], **sections: Options) -> dict[str, Any]:
    return config | {name: config.get(name, {}) | options for name, options in sections.items()}
