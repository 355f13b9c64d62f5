"""The WebShop environment."""

import operator
import os
import random
from typing import TYPE_CHECKING, Literal

from envs.base import Env, Info, Split, StepResult, split_of
from envs.errors import UserError

if TYPE_CHECKING:
    from envs.webshop.episode import Episode


class WebShop(Env):
    """Find and buy the product that an instruction describes (Yao et al. 2022).

    Args:
        catalogue: `builtin` (a generated shop), `small` (the official 1,000 products), `full` (all 1.18
            million) or a folder of the official files. `small` and `full` are downloaded once.
        layout: `official` is the simulator's exact text; `compact` takes far fewer tokens.
        goals: `synthetic` instructions are made from templates; `human` ones were written by crowd workers.
        split_by: `product` keeps each product's goals in one split; `official` is the papers' split, in
            which test products also occur in training.
        results_per_page: Search results on a page of the compact layout.
        title_words: Words of each result's title in the compact layout.
        values_per_option: Values of an option group that the compact layout shows at a time.
        fix_color_matching: Reduce a goal's colour as the chosen one is reduced, so that every goal can
            score 1. Returns are then not comparable with published ones.
        cache_dir: Where downloads and search indexes are kept; by default, in the user's cache folder.
    """

    splits_by_content = True
    in_process = True

    def __init__(
        self,
        catalogue: str = "builtin",
        layout: Literal["official", "compact"] = "official",
        goals: Literal["synthetic", "human"] = "synthetic",
        split_by: Literal["product", "official"] = "product",
        results_per_page: int = 5,
        title_words: int = 8,
        values_per_option: int = 20,
        fix_color_matching: bool = False,
        cache_dir: str | None = None,
    ) -> None:
        # Imported here so that `import envs` loads neither NumPy nor the text libraries.
        from envs.webshop.compact import CompactLayout
        from envs.webshop.files import HUMAN_FILE
        from envs.webshop.loading import load_catalogue
        from envs.webshop.official import OfficialLayout

        _check_choice("layout", layout, ("official", "compact"))
        _check_choice("goals", goals, ("synthetic", "human"))
        _check_choice("split_by", split_by, ("product", "official"))
        _check_choice("fix_color_matching", fix_color_matching, (False, True))
        _check_positive("results_per_page", results_per_page)
        _check_positive("title_words", title_words)
        _check_positive("values_per_option", values_per_option)
        _check_path("catalogue", catalogue)
        if cache_dir is not None:
            _check_path("cache_dir", cache_dir)

        self._catalogue = load_catalogue(catalogue, cache_dir)
        if goals not in self._catalogue.goal_kinds:
            source = HUMAN_FILE if goals == "human" else "the attributes file (items_ins_v2*.json)"
            raise UserError(f"The catalogue {catalogue} has no {goals} goals. They come from {source}.")
        compact = CompactLayout(results_per_page, title_words, values_per_option)
        self._layout = compact if layout == "compact" else OfficialLayout()
        self._goals, self._split_by, self._fix_color_matching = goals, split_by, fix_color_matching
        self._episode: Episode | None = None
        self.system_prompt = self._layout.system_prompt

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        """Start a task. `options` may hold `split`, or a `goal` to play, and `prices` by asin."""
        from envs.webshop.episode import Episode
        from envs.webshop.overrides import given_goal, given_prices

        split, options = split_of(options), options or {}
        if options.get("goal") is None:
            seed = random.SystemRandom().getrandbits(63) if seed is None else operator.index(seed)
            goal = self._catalogue.goal(self._goals, self._split_by, split, seed)
        else:
            goal = given_goal(options["goal"], self._catalogue)
        prices = given_prices(options.get("prices") or {})
        self._episode = Episode(self._catalogue, self._layout, goal, prices, self._fix_color_matching)
        return self._episode.page.text, {
            "task": goal.task_id,
            "cluster": goal.asin,
            "actions": self._episode.actions(),
            "state": "start",
        }

    def step(self, action: str) -> StepResult:
        return self._current().step(action)

    def expert(self) -> str:
        """The next action of a good solution, judged from the instruction and the pages seen so far."""
        return self._current().expert.act()

    def task_count(self, split: Split) -> int:
        """How many goals `split` holds. The seeds below this number give each of them once."""
        return self._catalogue.goal_count(self._goals, self._split_by, split_of({"split": split}))

    def _current(self) -> "Episode":
        if self._episode is None:
            raise UserError("Call WebShop.reset() before step() or expert().")
        return self._episode


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise UserError(f"WebShop's {name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def _check_positive(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise UserError(f"WebShop's {name} must be a whole number of at least 1, not {value!r}.")


def _check_path(name: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise UserError(f"WebShop's {name} must be a name or a path, not {value!r}.")
