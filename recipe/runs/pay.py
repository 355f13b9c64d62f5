"""Two runs' returns compare only if the same things pay them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envs.errors import UserError
from recipe.config.options_tree import leaves
from recipe.config.typed import Config
from recipe.config.variables import nameless
from recipe.runs.content import Content, pays
from recipe.runs.measured import JUDGE, PAYERS, held_out_option

# These arguments are part of the agent, or choose the tasks, whose ids show any difference.
_PAY_NOTHING = {
    "envs.Tasks": (
        "train",
        "val",
        "test",
        "prompt",
        "tools",
        "system_prompt",
        "tool_timeout",
        "max_result_chars",
        "user_timeout",
    ),
    "envs.Program": ("train", "val", "test", "split_by"),
    "envs.WebShop": ("layout", "cache_dir"),
    "envs.TextWorld": ("train_games", "cache_dir"),
    "envs.BabyAI": ("layout",),
    "envs.ALFWorld": ("show_actions", "cache_dir"),
}


class Pay:
    """What decides the return of a held-out episode, apart from the replies."""

    def __init__(self, config: Config) -> None:
        stored = config.stored
        self.penalties = {name: stored["data"][name] for name in ("format_penalty", "context_penalty")}
        self.callbacks = [type(one).__name__ for one in config.trainer["callbacks"] if pays(one)]
        held_out = held_out_option(stored)
        self.option, env = f"data.{held_out}", {"data": {held_out: stored["data"][held_out]}}
        data = {
            "data": {name: config.unbuilt["data"][name] for name in (held_out, "judge")},
            "model": {},
            "advantages": {},
        }
        self.content = Content({**config.unbuilt, **data}, config.objects)
        self.shown, self.settings = dict[str, Any](), dict[str, Any]()  # by their names in the environment
        for place, value in leaves(env):
            name = place.name.removeprefix(f"{self.option}.")
            self.shown[name] = value
            self.settings[name] = self.content.digests.get(
                place.name, nameless(place, value) if isinstance(value, str) else value
            )
        for name, kind in self.shown.items():
            if name.endswith("class_path"):
                free = tuple(f"{name.removesuffix('class_path')}{one}." for one in _PAY_NOTHING.get(kind, ()))
                self.settings = {k: v for k, v in self.settings.items() if not f"{k}.".startswith(free)}

    @property
    def kind(self) -> str:
        return self.shown["class_path"]

    def files(self, argument: str) -> set[Path]:
        return set(self.content.files.get(f"{self.option}.{argument}", ()))


def require_same_pay(a: Config, b: Config) -> None:
    if found := list(_differences(Pay(a), Pay(b))):
        start = "A and B are not paid alike, so their difference would not be that of their policies."
        raise UserError(" ".join([start, *found, "An option that you give to `compare` applies to both."]))


def _differences(a: Pay, b: Pay) -> Iterator[str]:
    for name, value in a.penalties.items():
        if value != b.penalties[name]:
            yield f"data.{name} is {value} in A and {b.penalties[name]} in B: give --data.{name}={value}."
    if a.content.digests.get(PAYERS) != b.content.digests.get(PAYERS):
        own, other = (", ".join(pay.callbacks) or "none" for pay in (a, b))
        yield (
            f"The callbacks that may change rewards are {own} in A and {other} in B"
            f"{', with other settings' * (own == other)}: give --trainer.callbacks=null, or one list."
        )
    if len({pay.content.digests.get(JUDGE) for pay in (a, b)} - {None}) > 1:
        yield "They have different judges: give one as --data.judge."
    whole = "give one environment as --data.val_env."
    if {a.kind, b.kind} == {"envs.Tasks", "envs.Program"}:
        tasks, program = (a, b) if a.kind == "envs.Tasks" else (b, a)
        if not tasks.files("reward") <= program.files("run"):
            yield (
                f"The program {program.shown['run']} scores itself, and does not import the other's reward, "
                f"{tasks.shown['reward']}: have it return that, or {whole}"
            )
    elif a.kind != b.kind:
        yield f"The environment is {a.kind} in A and {b.kind} in B: {whole}"
    elif names := [name for name in a.settings | b.settings if a.settings.get(name) != b.settings.get(name)]:
        for name in names[:3]:
            first, second = a.shown.get(name), b.shown.get(name)
            is_an_option = a.option == b.option and "." not in name
            remedy = (
                f"give --{a.option}.{name}={'null' if first is None else first}." if is_an_option else whole
            )
            yield f"The environment's {name} is {first} in A and {second} in B: {remedy}"
