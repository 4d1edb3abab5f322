"""The user-space initiator of rig/guest/vioscsi, which runs the limits module on a real device."""

from pathlib import Path

from pydantic import BaseModel

from virtfix import programs
from virtfix.errors import RigError
from virtfix.guest import Guest
from virtfix.paths import ROOT
from virtfix.rig import Rig
from virtfix.scsidevice import ScsiHost
from virtfix.scsifigures import QueueFigures
from virtfix.vioscsi import library
from virtfix.vioscsi.limits import Settings

PROGRAM = "vioscsi-initiator"
#: Requests in flight. Each has its own extent, from the start of target 0, which is overwritten.
EXTENTS = 4
_MIB = 1 << 20


class Report(BaseModel):
    """Counts cover a checked pass of writes, a checked pass of reads, and the timed reads."""

    # The device, as the initiator found it.
    features: int
    queue_size: int
    seg_max: int
    max_sectors: int
    indirect: bool
    max_buf_elements: int
    # The policy's answer.
    max_transfer_length: int
    queue_depth: int
    # Commands, as they went to the device.
    commands: int
    bytes: int
    descriptors: int
    longest_chain: int
    chain_violations: int
    max_sectors_violations: int
    #: Those whose list held less data than the command named.
    short_lists: int
    #: Small commands besides, which lay down and read back the data for the checks.
    careful_commands: int
    # Requests, as Windows would see them.
    requests: int
    failed_ios: int
    #: Reported as done, with the wrong data.
    corrupt_ios: int
    timed_good_bytes: int
    timed_seconds: float

    @property
    def commands_per_mib(self) -> float:
        return self.commands * _MIB / self.bytes

    @property
    def throughput_mib_s(self) -> float:
        return self.timed_good_bytes / _MIB / self.timed_seconds


def build(rig: Rig) -> Path:
    """For `Machine.programs`."""
    folders = ("rig/guest/vioscsi", "rig/ring", library.SOURCES)
    files = sorted(path for folder in folders for path in (ROOT / folder).glob("*.[ch]"))
    return programs.build(rig, PROGRAM, [str(path.relative_to(ROOT)) for path in files])


def run(
    guest: Guest,
    host: ScsiHost,
    policy: str,
    settings: Settings,
    *,
    request_kib: int,
    milliseconds: int,
    page_offset: int = 512,
    run_pages: int = 1,
    negotiate: bool = False,
) -> Report:
    """Take the device from the guest's kernel, and run the workload on it.

    Each buffer starts `page_offset` bytes into a page, and `run_pages` of its pages in a row are
    physical neighbours. With `negotiate`, the provisional limit on a buffer's elements is taken
    if the device offers it. On our back end, the initiator's counts must agree with the device's.
    """
    values = {
        "policy": policy,
        "physical-breaks": settings.physical_breaks,
        "request-kib": request_kib,
        "milliseconds": milliseconds,
        "page-offset": page_offset,
        "run-pages": run_pages,
    }
    flags = {"long-chains": settings.long_chains, "dump": settings.dump, "negotiate": negotiate}
    words = [f"--{name}={value}" for name, value in values.items() if value is not None]
    words += [f"--{name}" for name, wanted in flags.items() if wanted]
    before = host.figures() if host.backend else None
    done = guest.run(PROGRAM, *words, host.pci_address(guest))
    report = Report.model_validate_json(done.stdout)
    if before is not None:
        _compare(report, (host.figures() - before).total, guest.command_log)
    return report


def _compare(report: Report, seen: QueueFigures, log: Path) -> None:
    broken = seen.violations
    counts = {
        "commands": (report.commands + report.careful_commands, seen.commands),
        # The data of a command goes one way, so a chain that breaks the larger limit breaks both.
        "chains beyond a limit": (
            report.chain_violations,
            max(broken.queue_size, broken.seg_max, broken.max_buf_elements),
        ),
    }
    for what, (sent, received) in counts.items():
        if sent != received:
            raise RigError(f"The initiator sent {sent} {what}; the back end saw {received}.", log)
