"""Sampling in a guest with perf, and the flame graph of what it has recorded."""

from pathlib import Path

from virtfix.core.paths import GUEST
from virtfix.profiling import flamegraph
from virtfix.vm.guest import Guest

#: A machine on which `draw` is called must have this program.
PROGRAM = GUEST / "save-output"
_DATA, _TEXT = "/run/perf.data", "/run/perf.txt"
_TIMEOUT_S = 4 * 3600


def record(event: str, samples_per_s: int) -> tuple[object, ...]:
    """A command that lacks only what to sample."""
    quick = ("-B", "-N", "--no-bpf-event")
    return "perf", "record", "-g", "-e", event, "-F", samples_per_s, *quick, "-o", _DATA


def draw(guest: Guest, folded: Path, svg: Path, title: str) -> flamegraph.Stacks:
    script = ("perf", *flamegraph.PERF_SCRIPT, "--no-inline", "-i", _DATA)
    guest.run(PROGRAM.name, _TEXT, *script, timeout_s=_TIMEOUT_S)
    stacks = flamegraph.fold(guest.read(_TEXT))
    flamegraph.write_folded(stacks, folded)
    flamegraph.draw(stacks, svg, title)
    return stacks
