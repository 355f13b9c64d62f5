"""The commands beside Lightning's own. Those that take no config start without importing torch."""

from pkgutil import resolve_name

from jsonargparse import ArgumentParser

SUMMARIES = {
    "fit": "Trains: SFT, then RL.",
    "validate": "Plays the validation split, with a checkpoint or with the untrained model.",
    "test": "Plays the test split, likewise.",
    "check": "Tries the config, the environment and the chat template, and estimates memory.",
    "play": "Shows episodes, played by the model, by the expert or by you.",
    "compare": "Plays two runs or checkpoints on the same test tasks, and gives their paired difference.",
    "report": "Writes one offline HTML page about one run or several.",
    "export": "Writes a run's policy as a peft adapter, or as a whole model.",
    "init": "Copies the shipped configs and examples into a folder.",
    "sweep": "Runs a study: a grid of runs, with seeds.",
}
WITHOUT_CONFIG = ("compare", "report", "export", "init", "sweep")


def run_without_config(name: str, args: list[str]) -> None:
    command = resolve_name(f"recipe.commands.{name}")
    parser = ArgumentParser(prog=f"python -m recipe {name}", description=SUMMARIES[name])
    command.add_arguments(parser)
    getattr(command, name)(**parser.parse_args(args).as_dict())
