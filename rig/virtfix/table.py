"""Results as short tables, for a terminal."""

from collections.abc import Iterable, Sequence
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from virtfix.results import CaseResult, ScenarioResult, Verdict

_COLOURS = {
    Verdict.PASS: "green",
    Verdict.FAIL: "red",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.ERROR: "red",
}
_UNLIMITED_COLUMNS = 1000


def figure(value: float) -> str:
    return (
        f"{value:,.0f}"
        if abs(value) >= 1000 or value == int(value)
        else f"{value:#.3g}".rstrip(".")
    )


def show(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """Print a table. Cells are taken as they are, never as markup, and wrap only on a terminal."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _UNLIMITED_COLUMNS
    console.print(table)


def show_result(result: ScenarioResult, accel: str) -> None:
    console = Console(soft_wrap=True)
    console.print(Text.assemble((result.name, "bold"), f": {result.summary}"))
    several = len({case.name for variant in result.variants for case in variant.cases}) > 1
    rows: list[list[str | Text]] = []
    for variant in result.variants:
        for case in variant.cases:
            for index, row in enumerate(_rows(result, variant.name, case, accel)):
                label = (variant.name, case.name) if index == 0 else ("", "")
                rows.append([*label[: 1 + several], *row])
    if rows:
        show(["variant", *(["case"] * several), "metric", "figure", "claim", "verdict"], rows)
    word = Text("skipped" if result.skipped else result.verdict, f"bold {_COLOURS[result.verdict]}")
    reason = f": {result.reason}" if result.reason else ""
    console.print(Text.assemble(f"{result.name}: ", word, reason, "\n"))


def _rows(
    result: ScenarioResult, variant: str, case: CaseResult, accel: str
) -> Iterable[list[str | Text]]:
    """The case's first metric, and every other that a claim is about."""
    for index, (name, metric) in enumerate(case.metrics.items()):
        shown = figure(median(metric.samples)) + (f" ({accel})" if metric.kind == "time" else "")
        here = (variant, case.name, name)
        about = [c for c in result.claims if (c.variant, c.case, c.metric) == here]
        for claim in about:
            ratio = claim.value if claim.relative else None
            yield [
                name,
                shown if ratio is None else f"{shown}, {figure(ratio)} ×",
                claim.claim + (" (the fault)" if claim.fault else ""),
                Text(claim.verdict, _COLOURS[claim.verdict]),
            ]
        if index == 0 and not about:
            yield [name, shown, "", ""]
