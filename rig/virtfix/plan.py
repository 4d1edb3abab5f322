"""Works out what a series would do to a tree. Nothing here writes to disk."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from virtfix import tables
from virtfix.diff import Diff
from virtfix.errors import Conflict
from virtfix.stack import Fix, Patch, Series
from virtfix.tree import Changes, Reader, overlay


class State(StrEnum):
    APPLIES = "applies"
    PRESENT = "present"
    NOT_APPLICABLE = "not-applicable"


@dataclass(frozen=True)
class Step:
    patch: Patch
    state: State
    changes: Changes = field(default_factory=dict)


def select(
    fixes: Mapping[str, Fix], only: Iterable[str] = (), extra: Iterable[str] = ()
) -> set[str]:
    """The fixes that --only and --with choose, with all that those need."""
    names = {name: name for name in fixes}
    pending = [tables.pick("fix", name, names) for name in only]
    pending = pending or [name for name, fix in fixes.items() if fix.default]
    pending += [tables.pick("fix", name, names) for name in extra]
    chosen: set[str] = set()
    while pending:
        if (name := pending.pop()) not in chosen:
            chosen.add(name)
            pending += fixes[name].needs
    return chosen


def merged(steps: Iterable[Step]) -> dict[str, bytes | None]:
    return {path: content for step in steps for path, content in step.changes.items()}


def for_base(series: Series, read: Reader, fixes: Collection[str], base: str) -> list[Step]:
    """The plan for one of the series' own bases, where every patch must fit as it is."""
    steps: list[Step] = []
    for patch in series.patches(base):
        if patch.fix in fixes:
            steps.append(_step(series, [patch], overlay(read, merged(steps)), optional=False))
    return steps


def for_tree(series: Series, read: Reader, fixes: Collection[str]) -> list[Step]:
    """The plan for any tree. Each patch is taken in the first of its forms that fits."""
    all_forms = series.forms()
    present = _already_there(all_forms, read)
    steps: list[Step] = []
    for forms in all_forms:
        first = forms[0]
        if first.fix not in fixes:
            continue
        if first.name in present:
            steps.append(Step(present[first.name], State.PRESENT))
        else:
            current = overlay(read, merged(steps))
            steps.append(_step(series, forms, current, optional=first.base is not None))
    return steps


def _step(series: Series, forms: Sequence[Patch], read: Reader, optional: bool) -> Step:
    conflicts = []
    for patch in forms:
        try:
            changes = patch.content.apply(read)
        except Conflict as conflict:
            conflicts.append(str(conflict))
        else:
            return Step(patch, State.APPLIES if changes else State.PRESENT, changes)
    if optional:
        return Step(forms[0], State.NOT_APPLICABLE)
    raise Conflict(f"{series.name}/{forms[0].name} does not apply: {min(conflicts, key=len)}")


def _already_there(all_forms: Sequence[Sequence[Patch]], read: Reader) -> dict[str, Patch]:
    """Take the diffs off from the last to the first, since a later one can hide an earlier one."""
    present = {}
    undone: dict[str, bytes | None] = {}
    for forms in reversed(all_forms):
        for patch in forms:
            if not isinstance(patch.content, Diff):
                continue
            try:
                undone |= patch.content.apply(overlay(read, undone), reverse=True)
            except Conflict:
                continue
            present[patch.name] = patch
            break
    return present
