"""The commands beside Lightning's own. Those that take no config start without importing torch."""

import re
from pkgutil import resolve_name

DESCRIPTION = "SFT, then Turn-PPO, on one GPU. With --traceback, any command shows where an error arose."
SUMMARIES = {
    "fit": "Trains: SFT, then RL.",
    "validate": "Plays the validation split, with a checkpoint or with the untrained model.",
    "test": "Plays the test split, likewise.",
    "check": "Tries the config, the environment and the chat template, and estimates memory.",
    "play": "Shows episodes, played by the model, by the expert or by you.",
    "compare": "Plays two runs or checkpoints on the same test tasks, and gives their paired difference.",
    "credit": "Sets the critic's values and advantages beside what playing on from each turn earns.",
    "report": "Writes one offline HTML page about one run or several.",
    "serve": "Answers OpenAI's chat completions with a run's agent, on this machine.",
    "export": "Writes a run's policy as a peft adapter, or as a whole model.",
    "init": "Copies the shipped configs and examples into a folder.",
    "sweep": "Runs a study: a grid of runs, with seeds.",
}
WITHOUT_CONFIG = ("compare", "credit", "report", "serve", "export", "init", "sweep")
_TAKE_OPTIONS = ("compare", "credit", "serve")


def overview() -> str:
    commands = (f"  {name:10}{summary}" for name, summary in SUMMARIES.items())
    usage = "usage: python -m recipe COMMAND [--config FILE] [--section.option=VALUE]"
    return "\n".join(
        [usage, "", DESCRIPTION, "", *commands, "", "COMMAND --help lists a command's options.\n"]
    )


def run_without_config(name: str, args: list[str]) -> None:
    from jsonargparse import ArgumentParser  # `--help` must not wait for it

    command = resolve_name(f"recipe.commands.{name}")
    parser = ArgumentParser(prog=f"python -m recipe {name}", description=SUMMARIES[name])
    command.add_arguments(parser)
    if name not in _TAKE_OPTIONS:
        getattr(command, name)(**parser.parse_args(args).as_dict())
        return
    parser.epilog = "An option of `fit`, written as --model.dtype=bfloat16, overrides the run's own."
    options = [arg for arg in args if re.match(r"--\w+\.[\w.]+=", arg)]
    own = parser.parse_args([arg for arg in args if arg not in options])
    getattr(command, name)(**own.as_dict(), options=options)
