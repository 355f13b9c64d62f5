"""Warns of the signs that a run is collapsing, and says what to try."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.hooks import RolloutCallback
from recipe.analysis.results import Row

Test = Callable[[Row], bool]


@dataclass(frozen=True)
class Sign:
    """`shows` must hold in `epochs` epochs running, of those that have `metric`."""

    metric: str
    shows: Test
    meaning: str
    remedy: str
    epochs: int = 1


def _is_idle(row: Row) -> bool:
    """A callback may give advantages where the rewards give none."""
    return row.get("policy/nothing_to_learn", 1) > 0 and "dagger/labels" not in row


def _cut_in_reasoning(split: str) -> Sign:
    return Sign(
        f"{split}/cut_in_reasoning",
        lambda row: row[f"{split}/cut_in_reasoning"] > 0.2,
        "many replies end before their reasoning does, and so hold no action",
        "Raise data.max_reply_tokens, or turn thinking off in data.chat_template_kwargs. If they are short, "
        "SFT must teach the model to close its think block.",
    )


SIGNS = (
    Sign(
        "policy/clip_fraction",
        lambda row: row["policy/clip_fraction"] > 0.5,
        "most of the update is clipped",
        "Lower model.lr or data.passes, or set model.stop_kl.",
        epochs=2,
    ),
    Sign(
        "policy/approx_kl",
        lambda row: row["policy/approx_kl"] > 1,
        "one epoch moved the policy very far",
        "Lower model.lr, or set model.stop_kl.",
    ),
    Sign(
        "policy/entropy",
        lambda row: (
            row["policy/entropy"] < 0.01
            and row.get("train/success", 0) < 0.9
            and not row.get("train/judge_only")
        ),
        "the policy has stopped exploring, and still fails",
        "Raise data.temperature, model.entropy_coef or kl.coef, or use less SFT.",
        epochs=2,
    ),
    Sign(
        "train/return_std",
        lambda row: (
            row["train/return_std"] < 1e-6 and row.get("train/episodes_played", 0) > 1 and _is_idle(row)
        ),
        "every episode earns the same, so there is nothing to learn from",
        "If all fail, add SFT, denser rewards or easier tasks. If all succeed, use harder ones.",
        epochs=3,
    ),
    Sign(
        "train/flat_groups",
        lambda row: (
            row["train/flat_groups"] > 0.95
            and row.get("train/return_std", 1) >= 1e-6
            and "kl/teacher" not in row
        ),
        "the episodes of each group earn the same, so comparing them teaches nothing",
        "Raise data.temperature or data.group_size, or use tasks that the policy sometimes fails.",
        epochs=3,
    ),
    Sign(
        "val/judge_order_disagreement",
        lambda row: row["val/judge_order_disagreement"] > 0.7,
        "the judge's verdict mostly changes with the order of the episodes, so it is near chance",
        "Use a stronger judge, or a rubric that tells these episodes apart.",
        epochs=2,
    ),
    Sign(
        "train/judge_length_correlation",
        lambda row: row["train/judge_length_correlation"] > 0.7 and row.get("train/judge_agreement", 0) < 0.7,
        "the judge favours long episodes, and the policy may learn to pad them",
        "Read its reasons in the report, and have the rubric count needless words as a fault.",
        epochs=3,
    ),
    Sign(
        "train/judge_agreement",
        lambda row: row["train/judge_agreement"] < 0.5,
        "the judge mostly prefers the episode that the reward does not",
        "Read its reasons in the report, and mend the rubric.",
        epochs=3,
    ),
    *map(_cut_in_reasoning, ("train", "val", "test")),
    Sign(
        "train/malformed",
        lambda row: row["train/malformed"] > 0.5,
        "most replies hold no action",
        "Raise data.max_reply_tokens if they are cut short. Otherwise add SFT, or lower model.lr.",
    ),
)


class Health(RolloutCallback):
    """Warns when a sign appears, and again only after it has gone. The `kl` callback watches KL itself."""

    def __init__(self) -> None:
        self._streaks = dict.fromkeys(SIGNS, 0)

    def on_metrics(self, trainer: Trainer, row: Row) -> None:
        for sign in SIGNS:
            if sign.metric in row:
                self._streaks[sign] = self._streaks[sign] + 1 if sign.shows(row) else 0
                if self._streaks[sign] == sign.epochs:
                    rank_zero_warn(
                        f"{sign.metric} is {row[sign.metric]:.3g} in epoch {row['epoch']:.0f}: "
                        f"{sign.meaning}. {sign.remedy}"
                    )
