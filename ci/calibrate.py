"""Measures the regression judge, by resampling a real `virtfix bench` run.

    .venv/bin/python ci/calibrate.py RESULTS METRIC

The run's old side is an ordinary build, and its new side has a slowdown planted.
"""

import random
import sys
from pathlib import Path
from statistics import mean, median, stdev

from virtfix import results
from virtfix.regression import judge
from virtfix.results import Change

JOBS = 20_000
SEED = 1
WANTED_POWER = 0.9


def alarms(old: list[float], new: list[float], higher_is_better: bool) -> float:
    """The share of jobs, each with the default number of boots, that report a regression."""
    draw, boots = random.Random(SEED).choices, judge.samples_needed(1, stray_boots=1)
    jobs = ((draw(old, k=boots), draw(new, k=boots)) for _ in range(JOBS))
    return mean(judge.of_time(*job, higher_is_better, 1).change is Change.REGRESSED for job in jobs)


def main(path: str, name: str) -> None:
    (scenario,) = results.load(Path(path)).scenarios
    plain, slowed = (variant.cases[0].metrics[name] for variant in scenario.variants)
    old, higher = plain.samples, plain.better == "higher"
    print(f"boots: {len(old)} and {len(slowed.samples)}; noise: {stdev(old) / mean(old):.1%}")
    print(f"planted change: {median(slowed.samples) / median(old) - 1:+.1%}")
    print(f"false alarms: {alarms(old, old, higher):.2%}")
    print(f"caught: {alarms(old, slowed.samples, higher):.2%}")
    for percent in range(1, 100):
        factor = 1 - percent / 100 if higher else 1 + percent / 100
        if alarms(old, [value * factor for value in old], higher) >= WANTED_POWER:
            print(f"smallest change caught 9 times in 10: {percent}%")
            break


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
