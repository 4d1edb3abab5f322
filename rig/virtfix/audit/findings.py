"""Applies every rule to a report, and writes the findings as text or JSON."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import click

from virtfix.audit.host import Host
from virtfix.audit.lines import Line
from virtfix.audit.report import Report
from virtfix.audit.rule import Rule, State, Verdict, all_rules
from virtfix.errors import Status

_COLOURS = {State.AFFECTED: "red", State.LIKELY: "yellow", State.UNKNOWN: "cyan", State.OK: "green"}
_QUOTED_CHARS = 200
_SHOWN_LINES = 6
_SHOWN_GUESTS = 20
_COLUMNS = 86
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]+")


@dataclass(frozen=True)
class Finding:
    rule: Rule
    verdict: Verdict


def of(report: Report) -> list[Finding]:
    """A finding for each rule, the worst first."""
    host = Host(report)
    found = [Finding(rule, rule.judge(host)) for rule in all_rules().values()]
    return sorted(found, key=lambda finding: list(State).index(finding.verdict.state))


def status(findings: Sequence[Finding]) -> Status:
    states = {finding.verdict.state for finding in findings}
    if states & {State.AFFECTED, State.LIKELY}:
        return Status.FAILED
    return Status.GOOD if State.OK in states else Status.INCONCLUSIVE


def _quoted(line: Line) -> str:
    return line.text if len(line.text) <= _QUOTED_CHARS else line.text[:_QUOTED_CHARS] + "…"


def _unread(report: Report) -> list[tuple[str, str]]:
    return sorted((place.name, reason) for place, reason in report.unread.items())


def as_json(findings: Sequence[Finding], report: Report) -> dict[str, object]:
    def one(rule: Rule, verdict: Verdict) -> dict[str, object]:
        return {
            "id": rule.id,
            "state": verdict.state,
            "title": rule.title,
            "reason": verdict.reason,
            "evidence": [
                {"file": line.file, "line": line.number, "text": _quoted(line)}
                for line in verdict.evidence
            ],
            "guests": verdict.guests,
            "collect": verdict.collect,
            "cost": rule.cost,
            "source": rule.source,
            "remedy": rule.remedy,
            "security": rule.security,
        }

    return {
        "format": 1,
        "findings": [one(finding.rule, finding.verdict) for finding in findings],
        "unread": [{"file": name, "reason": reason} for name, reason in _unread(report)],
    }


def _some(items: Sequence[str], limit: int) -> list[str]:
    rest = [f"and {len(items) - limit} more, which --json lists"] if len(items) > limit else []
    return [*items[:limit], *rest]


def _field(label: str, texts: Sequence[str], wrap: bool = True) -> Iterator[str]:
    """A report's text is untrusted, and must not reach the terminal as control codes."""
    lines = [_CONTROL.sub(" ", text) for text in texts]
    if wrap:
        lines = [
            line for text in lines for line in textwrap.wrap(text, _COLUMNS, break_on_hyphens=False)
        ]
    for index, line in enumerate(lines):
        yield f"  {'' if index else label:10}{line}"


def _describe(rule: Rule, verdict: Verdict) -> Iterator[str]:
    state = click.style(f"{verdict.state:10}", fg=_COLOURS[verdict.state], bold=True)
    yield f"{state}  {rule.id}: {rule.title}"
    yield from _field("", [verdict.reason])
    if verdict.state is State.OK:
        return
    shown = [f"{line.file}:{line.number}: {_quoted(line)}" for line in verdict.evidence]
    yield from _field("Evidence", _some(shown, _SHOWN_LINES), wrap=False)
    yield from _field("Guests", [", ".join(_some(verdict.guests, _SHOWN_GUESTS))])
    yield from _field("Collect", verdict.collect, wrap=False)
    if verdict.state is not State.UNKNOWN:
        yield from _field("Cost", [rule.cost])
        yield from _field("Source", [rule.source])
        yield from _field("Remedy", [rule.remedy])
        yield from _field("Security", [rule.security or ""])
    yield ""


def as_text(findings: Sequence[Finding], report: Report) -> Iterator[str]:
    for finding in findings:
        yield from _describe(finding.rule, finding.verdict)
    yield ""
    unread = [f"{name}: {reason}" for name, reason in _unread(report)]
    yield from _field("Not read", _some(unread, _SHOWN_LINES), wrap=False)
    counts = Counter(finding.verdict.state for finding in findings)
    yield ", ".join(f"{counts[state]} {state}" for state in State) + "."
    if any("REPORT" in command for finding in findings for command in finding.verdict.collect):
        yield "Run the Collect commands on the host as root, with a report's folder for REPORT."
