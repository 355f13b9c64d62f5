"""Where a study's runs live. A folder's name ends in a digest of its options, so equal runs are one run."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from envs.errors import UserError
from recipe.files import copy_file, replacing
from recipe.history import CONFIG, DIVERGED, LAST, METRICS, STOPPED, carry_over, read_rows
from recipe.results import SFT_STEPS_LEFT, Row
from recipe.study.spec import Options, with_overlays_read

LOG = "log.txt"
# Options that change neither SFT nor its validations. Any other option gives a run its own SFT.
AFTER_SFT = (
    *("advantages", "kl", "phases.critic_warmup_epochs", "trainer.max_epochs"),
    *("model.level", "model.objective", "model.clip", "model.value_clip", "model.entropy_coef"),
    *("model.stop_kl", "model.loss_divisor", "model.lr", "model.anneal_lr", "model.importance_cap"),
    *("model.critic_lr", "model.critic_layers", "model.critic_memory", "model.skip_flat_groups"),
    *("data.episodes_per_epoch", "data.group_size", "data.passes", "data.reward_density", "data.strategy"),
)
# Likewise, once the second option no longer falls back on the first.
AFTER_SFT_GIVEN = {
    "data.minibatch_size": "data.sft_minibatch_size",
    "data.temperature": "data.val_temperature",
}
_COSMETIC = ("seed_everything", "trainer.default_root_dir", "trainer.enable_progress_bar", "code_folders")


@dataclass(frozen=True)
class Resolved:
    config: dict[str, Any]
    chosen: dict[str, Any]  # without the defaults, so that a later release's new options change no digest


@dataclass(frozen=True)
class Run:
    name: str
    key: str
    store: "Store"
    config: dict[str, Any]
    sft: "Run | None" = None  # the run whose checkpoint this one starts from

    @property
    def folder(self) -> Path:
        words = "-".join(re.findall(r"[a-z0-9_.]+", self.name.lower()))[-100:].lstrip(".-")
        return self.store.known.setdefault(self.key, self.store.folder / f"{words}-{self.key}")

    @property
    def finished(self) -> bool:
        """`trainer.max_time` may end a run, but not its SFT, whose score would pass for the whole one's."""
        last = read_rows(self.folder)[-1:] if (self.folder / STOPPED).is_file() else []
        return (self.folder / "adapter").is_dir() and not any(SFT_STEPS_LEFT in row for row in last)

    @property
    def diverged(self) -> bool:
        return (self.folder / DIVERGED).is_file()

    def create(self) -> None:
        """Make the folder, so that `fit --ckpt_path FOLDER` starts the run, as it would resume it."""
        if (self.folder / CONFIG).is_file():
            return
        if self.sft and not (self.sft.folder / LAST).is_file():
            raise UserError(f"{self.sft.folder} has lost its checkpoint. Delete it, and its SFT runs again.")
        with replacing(self.folder) as partial:
            partial.mkdir()
            if self.sft:
                carry_over(self.sft.folder, partial, self.config["phases"]["sft_epochs"] - 1)
                copy_file(self.sft.folder / LAST, partial / LAST)
            text = yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)
            (partial / CONFIG).write_text(text, encoding="utf-8")

    def test_folder(self, options: Options) -> Path:
        return self.folder / "tests" / digest(with_overlays_read(options))

    def test_row(self, options: Options) -> Row | None:
        done = sorted(self.test_folder(options).glob(f"*/{METRICS}"))
        return read_rows(done[-1].parent)[-1] if done else None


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
            # A wrong value of the last two would fail the SFT, and so every run that shares it.
            neutral = _with(
                config,
                trainer={"max_epochs": sft_epochs},
                model={"critic_layers": None, "critic_memory": None, "skip_flat_groups": False},
                data={"reward_density": "per_turn"},
            )
            sft = Run(named("SFT"), digest({"sft": sft_options(chosen), "seed": seed}), self, neutral)
        return Run(named(label), digest({"run": chosen, "seed": seed}), self, config, sft)


def scoring_of(config: dict[str, Any]) -> str:
    """Equal for the configs whose validation returns compare."""
    data = config["data"]
    return digest([data["val_env"] or data["env"], data["format_penalty"], data["context_penalty"]])


def sft_options(chosen: dict[str, Any]) -> dict[str, Any]:
    later = {*AFTER_SFT, *(name for name, own in AFTER_SFT_GIVEN.items() if chosen.get(own) is not None)}
    prefixes = tuple(f"{name}." for name in later)
    return {name: value for name, value in chosen.items() if not f"{name}.".startswith(prefixes)}


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:12]


def _with(config: dict[str, Any], **sections: Options) -> dict[str, Any]:
    return config | {name: config.get(name, {}) | options for name, options in sections.items()}
