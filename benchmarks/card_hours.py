"""How long `configs/webshop.yaml` takes on a card, by `check`'s estimate from an assumed pace."""

from pathlib import Path

from benchmarks.shapes import config_of
from modules.memory.estimate import block_layers
from recipe import api
from recipe.analysis.duration import Course, Pace, describe_duration
from recipe.config.given import Given

RECIPE = Path(__file__).parents[1] / "configs" / "webshop.yaml"
SHAPE = "qwen3-1.7b-shape"
# Assumed for an RTX 3060.
FLOP_RATE, DECODING_SECONDS_AN_EPOCH, TOKENS_AN_EPISODE = 10e12, 60, 2000


def duration(rollout: float, policy_update: float, total: float) -> str:
    """The arguments are forward passes for each token."""
    config = api.configure("fit", Given.of({"trainer.accelerator": "cpu"}, RECIPE))
    data, weights = config.data, sum(rows * columns for rows, columns in block_layers(config_of(SHAPE)))
    assert isinstance(data.demos, int)
    a_pass = 2 * weights * TOKENS_AN_EPISODE / FLOP_RATE
    play = rollout * a_pass + DECODING_SECONDS_AN_EPOCH / data.episodes_per_epoch
    pace = Pace(
        sft_epoch=data.demos * policy_update * a_pass,
        play=play,
        update=(total - rollout) * a_pass,
        validation=play,
    )
    interval = config.trainer["check_val_every_n_epoch"]
    return describe_duration(Course(data, config.phases, 0, config.max_epochs, interval, True, None), pace)
