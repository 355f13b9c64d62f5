import re

from benchmarks.card_hours import duration
from tests.support.runs import ROOT


def test_the_manuals_hours_are_checks_estimate_for_the_manuals_passes():
    results, hardware = (
        (ROOT / "docs" / f"{name}.md").read_text("utf-8") for name in ("results", "hardware")
    )
    row = next(line for line in results.splitlines() if line.startswith("| As the config is"))
    rollout, _, update, _, total = map(float, re.findall(r"\d\.\d+", row))
    hours = re.search(r"about [\d.]+ h", duration(rollout, update, total))[0]
    assert f"should take {hours} on an RTX 3060" in hardware
