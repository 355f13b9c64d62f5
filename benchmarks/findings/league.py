"""The league's table and picture: each method's gain over SFT on each task, in equal time."""

from statistics import mean

from matplotlib.figure import Figure

from benchmarks.findings.data import FOLDER, rows_of, scores
from recipe.analysis.intervals import interval_of_sample

STUDY, DEFAULT = "league", "default"


def axes() -> tuple[list[str], list[str]]:
    """The tasks, and the methods."""
    tasks, methods = zip(*(row.split(", ") for row in rows_of(STUDY)), strict=True)
    return list(dict.fromkeys(tasks)), list(dict.fromkeys(methods))


def start(task: str) -> dict[str, float]:
    return scores(STUDY, f"{task}, {DEFAULT}", "test/success_after_sft")


def gains(task: str, method: str, over: str | None = None) -> list[float]:
    """By seed, in points of test success: over another method, or else over the SFT that RL starts from."""
    before = scores(STUDY, f"{task}, {over}") if over else start(task)
    return [score - before[seed] for seed, score in scores(STUDY, f"{task}, {method}").items()]


def table() -> list[str]:
    tasks, methods = axes()

    def cell(points: list[float]) -> str:
        gain, (_, high) = interval_of_sample(points)
        return f"{gain:+.1f} ± {high - gain:.1f}".replace("-", "−")

    rows = [["Success after SFT", *(f"{mean(start(task).values()):.1f}%" for task in tasks)]]
    rows += [[f"Gain: {method}", *(cell(gains(task, method)) for task in tasks)] for method in methods]
    for rival in ("GRPO", "graph", "more SFT"):
        rows.append([f"The default less {rival}", *(cell(gains(task, DEFAULT, rival)) for task in tasks)])
    return [f"| {' | '.join(row)} |" for row in (["", *tasks], ["---"] * (1 + len(tasks)), *rows)]


def plot() -> None:
    tasks, methods = axes()
    figure = Figure(figsize=(10, 3), layout="constrained")
    for panel, task in zip(figure.subplots(1, len(tasks), sharey=True), tasks, strict=True):
        for place, method in enumerate(methods):
            points, colour = gains(task, method), "#1f6fc4" if method == DEFAULT else "#8a94a3"
            panel.barh(place, mean(points), color=colour, alpha=0.45)
            panel.plot(points, [place] * len(points), "o", color=colour, markersize=4)
        panel.axvline(0, color="#444", linewidth=0.8)
        panel.set_title(f"{task}, from {mean(start(task).values()):.0f}%", fontsize=10)
        panel.set(xlabel="Points of test success gained over SFT", ylim=(len(methods) - 0.5, -0.5))
        panel.set_yticks(range(len(methods)), methods)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(FOLDER / f"{STUDY}.png", dpi=100)
