"""Keeps the results of the given sweeps in docs/findings/, draws every study, and prints the claims' rows."""

import argparse
from pathlib import Path

from benchmarks.findings import league
from benchmarks.findings.claims import CLAIMS
from benchmarks.findings.data import keep, studies
from benchmarks.findings.plots import plot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("outs", nargs="*", type=Path, help="Each sweep's `out`, such as runs/algorithms.")
parser.add_argument("--store", type=Path, default=Path("runs/store"))
args = parser.parse_args()
for out in args.outs:
    keep(out, args.store)
league.plot()
print(*league.table(), sep="\n")
for study in (study for study in studies() if study != league.STUDY):
    plot(study)
    print(f"\n{study}", *(claim.line() for claim in CLAIMS if claim.study == study), sep="\n")
