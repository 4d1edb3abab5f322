"""Results in the forms that CI systems and pull requests take."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from virtfix import junit, table
from virtfix.results import MetricResult, Results

_MARKDOWN_MARKUP = re.compile(r"[\\`*\[\]<>|&~#@$!]|(?<!\w)_|_(?!\w)")


def write(results: Results, folder: Path) -> None:
    junit.write(results, folder)
    files = {
        "summary.md": markdown(results),
        "bencher.json": json.dumps(_bencher(results), indent=1),
        "bigger-is-better.json": json.dumps(_action(results, "higher"), indent=1),
        "smaller-is-better.json": json.dumps(_action(results, "lower"), indent=1),
    }
    for name, text in files.items():
        (folder / name).write_text(text + "\n", encoding="utf-8")


def _literal(text: str) -> str:
    return _MARKDOWN_MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def markdown(results: Results) -> str:
    lines = []
    for scenario in results.scenarios:
        lines += [f"### {_literal(scenario.name)}: {table.outcome(scenario)}", ""]
        headings, body = table.rows(scenario, results.fingerprint.accel)
        if body:
            rows = (headings, ["---"] * len(headings), *body)
            lines += [*(f"| {' | '.join(map(_literal, row))} |" for row in rows), ""]
        if remarks := [*filter(None, [scenario.reason]), *table.notes(scenario)]:
            lines += [*(f"- {_literal(remark)}" for remark in remarks), ""]
    return "\n".join(lines).rstrip()


def _metrics(results: Results) -> Iterator[tuple[str, str, MetricResult]]:
    for scenario in results.scenarios:
        for variant in scenario.variants:
            for case in variant.cases:
                for name, metric in case.metrics.items():
                    if metric.samples:
                        yield f"{scenario.name}/{variant.name}/{case.label}", name, metric


def _bencher(results: Results) -> dict[str, dict[str, dict[str, float]]]:
    """The Bencher Metric Format. Its measures are slugs."""
    found: dict[str, dict[str, dict[str, float]]] = {}
    for benchmark, name, metric in _metrics(results):
        found.setdefault(benchmark, {})[name.replace("_", "-")] = {
            "value": median(metric.samples),
            "lower_value": min(metric.samples),
            "upper_value": max(metric.samples),
        }
    return found


def _action(results: Results, better: str) -> list[dict[str, str | float]]:
    """github-action-benchmark's custom format, which takes one direction a file."""
    return [
        {
            "name": f"{benchmark}/{name}",
            "unit": metric.unit,
            "value": median(metric.samples),
            "range": f"± {(max(metric.samples) - min(metric.samples)) / 2:.4g}",
            "extra": f"median of {len(metric.samples)} boots, {results.fingerprint.accel}",
        }
        for benchmark, name, metric in _metrics(results)
        if metric.better == better
    ]
