import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from virtfix.audit import sources
from virtfix.audit.domain import Controller, Domain
from virtfix.audit.host import Host
from virtfix.audit.lines import Line
from virtfix.audit.rule import (
    TALK,
    Rule,
    Verdict,
    affected,
    likely,
    ok,
    over_guests,
    unknown,
    worst,
)

#: QEMU's version in a machine type, the first with a queue per vCPU, and Ubuntu's older names.
_MACHINES = (
    (re.compile(r"pc-(?:i440fx-|q35-)?(\d{1,3})\.(\d{1,3})"), (5, 2)),
    (re.compile(r"(?:pc-\w+-)?rhel(\d{1,3})\.(\d{1,3})"), (8, 4)),
)
_OLD_UBUNTU = ("trusty", "xenial", "bionic", "cosmic", "disco", "eoan", "focal", "groovy")
_NEW_UBUNTU = ("hirsute", "impish", "jammy", "kinetic", "lunar", "mantic", "noble", "oracular")
#: Fewer interrupts than this say nothing about a device under load.
_BUSY_INTERRUPTS = 100_000
_BUSIEST_SHARE = 0.95


def _defaults_to_one(machine_type: str) -> bool | None:
    for pattern, first_good in _MACHINES:
        if version := pattern.match(machine_type):
            return (int(version[1]), int(version[2])) < first_good
    names = set(machine_type.split("-"))
    return True if names & {*_OLD_UBUNTU} else False if names & {*_NEW_UBUNTU} else None


def _judge_controller(guest: Domain, controller: Controller) -> Verdict:
    line, queues = controller.line, controller.number("num-queues")
    if queues == 1:
        reason = "A guest with several vCPUs has a controller with one queue."
        return affected(reason, line, guests=[guest])
    default_is_one = None if queues else _defaults_to_one(guest.machine_type)
    if queues or default_is_one is False:
        return ok("Guests' controllers have several queues.", line)
    if default_is_one:
        reason = "Machine types up to QEMU 5.1 give a controller one queue by default."
        return affected(reason, line, guest.machine, guests=[guest])
    reason = "The default number of queues depends on the machine type's version."
    return unknown(reason, line, guest.machine, guests=[guest], collect=["virsh dumpxml GUEST"])


def _judge_guest(host: Host, guest: Domain) -> Verdict:
    return worst(*(_judge_controller(guest, controller) for controller in guest.controllers))


def _request_queues(host: Host) -> dict[str, list[tuple[list[int], Line]]]:
    """For each of the machine's own controllers, each queue's interrupts on each CPU."""
    queues = defaultdict(list)
    for line in host.report.lines(sources.INTERRUPTS):
        if found := re.fullmatch(r"\d+:((?:\s+\d{1,20}\b)+)\s.*\b(virtio\d+)-request", line.text):
            queues[found[2]].append(([int(count) for count in found[1].split()], line))
    return queues


def _hardware_queues(host: Host, device: str) -> list[Line]:
    """The block layer's queues for one of the device's disks."""
    files = [lines[0] for lines in host.report.files(sources.HARDWARE_QUEUES)]
    own = [line for line in files if f"/{device}/" in line.file]
    disks = Counter(line.file.rpartition("/mq/")[0] for line in own)
    return [line for line in own if line.file.startswith(f"{min(disks)}/mq/")]


def _judge_itself(host: Host) -> Iterator[Verdict]:
    """The audited machine may be a guest."""
    devices, kernel = _request_queues(host), host.kernel
    rhel7 = kernel if kernel and ".el7" in kernel.text and kernel.before(3, 10, 0, 1127) else None
    driver = host.module("virtio_scsi")
    if rhel7 and not devices and (not driver or driver.on):
        missing = [sources.INTERRUPTS, sources.MODULES]
        if driver:
            reason = "RHEL 7 before build 1127 gives virtio_scsi one hardware queue."
            yield likely(reason, rhel7.line, driver.line, collect=missing[:1])
        else:
            yield unknown(
                "This RHEL 7 kernel has the fault if it uses virtio_scsi.", collect=missing
            )
    elif driver and driver.on and not devices:
        yield unknown("The machine's own queues are not known.", collect=[sources.INTERRUPTS])
    for device, queues in devices.items():
        busiest, line = max(queues, key=lambda queue: sum(queue[0]))
        total, used = sum(sum(counts) for counts, _ in queues), _hardware_queues(host, device)
        missing = [sources.HARDWARE_QUEUES]
        if len(busiest) == 1:
            yield ok("This machine has one CPU, which one queue serves.", line)
        elif len(queues) == 1:
            yield affected(f"This machine's {device} has one request queue for all CPUs.", line)
        elif len(used) == 1:
            reason = f"This machine's {device} has {len(queues)} queues, but blk-mq got only one."
            yield affected(reason, used[0], line)
        elif used:
            yield ok(f"This machine's {device} uses {len(used)} hardware queues.", used[-1])
        elif rhel7:
            reason = "RHEL 7 before build 1127 gives virtio_scsi one hardware queue."
            yield likely(reason, rhel7.line, line, collect=missing)
        elif total >= _BUSY_INTERRUPTS and sum(busiest) >= _BUSIEST_SHARE * total:
            reason = f"One queue of this machine's {device} took nearly all its interrupts."
            yield likely(reason, line, collect=missing)
        elif kernel and not kernel.before(5, 0):
            yield ok(f"This kernel uses all {len(queues)} queues of {device}.", line, kernel.line)
        else:
            reason = "It is not known whether this kernel uses blk-mq for virtio_scsi."
            yield unknown(reason, line, collect=missing)


def _judge(host: Host) -> Verdict:
    itself = list(_judge_itself(host))
    if itself and not host.domains:
        return worst(*itself)
    guests = [guest for guest in host.domains if guest.controllers and guest.vcpus > 1]
    return worst(*itself, over_guests(host, guests, _judge_guest))


RULE = Rule(
    id="scsi-single-queue",
    title="virtio SCSI sends everything through one queue",
    judge=_judge,
    cost="One back-end thread ran at 96% while the others slept.",
    source=f"{TALK}; Red Hat bug 1752305",
    remedy="Give the controller a queue for each vCPU: num_queues=N (libvirt: <driver "
    "queues='N'/>). In RHEL 7, boot with scsi_mod.use_blk_mq=y, and use build 1127 or later or "
    "`virtfix apply linux-virtio TREE`.",
    symbols=("virtscsi_pick_vq", "virtscsi_queuecommand_single"),
)
