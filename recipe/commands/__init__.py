"""The commands beside `fit`, `validate` and `test`. Each is the function of its name, in its own file."""

DESCRIPTION = "SFT, then Turn-PPO, on one GPU. With --traceback, any command shows where an error arose."
SUMMARIES = {
    "fit": "Trains: SFT, then RL.",
    "validate": "Plays the validation split, with a checkpoint or with the untrained model.",
    "test": "Plays the test split or another, likewise, and gives results for each task.",
    "check": "Tries the config, environment and template. With --play=N, says if RL can work, and its time.",
    "play": "Shows episodes, played by the model, by the expert or by you.",
    "compare": "Plays two runs or checkpoints on the same test tasks, and gives their paired difference.",
    "credit": "Sets any estimator's credit beside what playing on from each turn earns.",
    "report": "Writes one offline HTML page about one run or several.",
    "serve": "Answers OpenAI's chat completions with a run's agent, on this machine.",
    "export": "Writes a run's policy as a peft adapter, or as a whole model.",
    "init": "Copies the shipped configs and examples into a folder.",
    "sweep": "Runs a study: a grid of runs, with seeds.",
}


def overview() -> str:
    commands = (f"  {name:10}{summary}" for name, summary in SUMMARIES.items())
    usage = "usage: python -m recipe COMMAND [--config FILE] [--section.option=VALUE]"
    return "\n".join(
        [usage, "", DESCRIPTION, "", *commands, "", "COMMAND --help lists a command's options.\n"]
    )
