"""Joins the results of a job's shards."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from virtfix import results
from virtfix.errors import InputError
from virtfix.regression import comparison
from virtfix.results import Results, ScenarioResult


def merge(paths: Sequence[Path], out: Path) -> Results:
    """Each case keeps its machine's fingerprint, and bench runs are judged anew, as one job."""
    parts = [results.load(path) for path in paths]
    folders = [(path if path.is_dir() else path.parent).resolve() for path in paths]
    if out in folders:
        raise InputError(f"{out} holds one of the parts. Give another --out.")
    merged = parts[0].model_copy()
    scenarios: dict[str, ScenarioResult] = {}
    for path, part in zip(paths, parts, strict=True):
        merged.bases |= part.bases
        merged.unfinished |= part.unfinished
        for scenario in part.scenarios:
            for case in (case for variant in scenario.variants for case in variant.cases):
                case.fingerprint = case.fingerprint or part.fingerprint
            if scenario.name in scenarios:
                _join(scenarios[scenario.name], scenario, path)
            else:
                scenarios[scenario.name] = scenario
    merged.scenarios = list(scenarios.values())
    comparison.within(merged)
    for folder in folders:
        for name in scenarios:
            if (source := results.inside(folder, name)) and source.is_dir():
                shutil.copytree(source, out / source.name, symlinks=True, dirs_exist_ok=True)
    return merged


def _join(whole: ScenarioResult, part: ScenarioResult, path: Path) -> None:
    if whole.sides and part.sides and whole.sides != part.sides:
        raise InputError(
            f"{path} compares other sides of {part.name}. Merge the shards of one job."
        )
    whole.sides = whole.sides or part.sides
    whole.seconds += part.seconds
    whole.claims += part.claims
    if results.SEVERITY.index(part.verdict) > results.SEVERITY.index(whole.verdict):
        whole.verdict, whole.reason = part.verdict, part.reason
    for variant in part.variants:
        if not (ours := whole.variant(variant.name)):
            whole.variants.append(variant)
        elif any(ours.case(case.name) for case in variant.cases):
            raise InputError(f"{path} repeats a case of {part.name}. Give each shard once.")
        else:
            ours.cases += variant.cases
