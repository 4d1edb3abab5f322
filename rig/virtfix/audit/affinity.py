"""Which CPUs Open vSwitch and pinned vCPUs run on, and a systemd drop-in that parts them."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass

from virtfix.audit import sources
from virtfix.audit.domain import cpu_set
from virtfix.audit.host import Host
from virtfix.audit.lines import Line
from virtfix.errors import InputError

#: With fewer, a busy handler would starve the main thread.
_FEWEST_CORES = 2
_COLLECT = "Run this as root on the host, or on a report made by `virtfix audit --collector`."


@dataclass(frozen=True)
class Affinity:
    cpus: Set[int]
    line: Line
    #: It was read from the running daemon, and not from its settings.
    seen: bool = False
    #: `cpus` are those that it avoids.
    inverse: bool = False

    def allows(self, cpu: int) -> bool:
        return (cpu in self.cpus) != self.inverse


def _tasks(host: Host) -> Iterator[tuple[str, str, Line]]:
    """Each kept thread's process id, its name, and the line with its CPUs."""
    for source in (sources.PROCESS_STATUS, sources.THREAD_STATUS):
        for lines in host.report.files(source):
            pid = re.search(r"proc/(\d+)/", lines[0].file)
            for line in lines:
                if pid and line.text.startswith("Cpus_allowed_list"):
                    yield pid[1], lines[0].text.removeprefix("Name:").strip(), line


def of_ovs(host: Host) -> Affinity | None:
    tasks = list(_tasks(host))
    daemons = {pid for pid, name, _ in tasks if name.startswith("ovs-vswitchd")}
    if lines := [line for pid, _, line in tasks if pid in daemons]:
        widest = max(lines, key=lambda line: len(cpu_set(line.text)))
        return Affinity({cpu for line in lines for cpu in cpu_set(line.text)}, widest, seen=True)
    settings = [line for lines in host.report.files(sources.OVS_UNIT) for line in lines]
    given: list[Line] = []
    for line in settings:
        if re.match(r"(CPUAffinity|AllowedCPUs)\s*=", line.text):
            given = [*given, line] if cpu_set(line.text) else []
    if given:
        return Affinity({cpu for line in given for cpu in cpu_set(line.text)}, given[-1])
    if option := host.option("systemd.cpu_affinity"):
        return Affinity(cpu_set(option[0]), option[1])
    option = host.option("isolcpus")
    # With flags that leave out "domain", the scheduler still uses those CPUs.
    if option and (option[0][:1].isdigit() or "domain" in option[0]):
        return Affinity(cpu_set(option[0]), option[1], inverse=True)
    return None


def pins(host: Host) -> dict[int, dict[int, Line] | None]:
    """For each guest, by its id(), what its definition pins and what its threads show."""
    seen: dict[str, dict[int, Line]] = {}
    for pid, name, line in _tasks(host):
        if name.endswith("/KVM"):
            cpus = cpu_set(line.text)
            seen.setdefault(pid, {}).update(dict.fromkeys(cpus if len(cpus) == 1 else (), line))
    return {id(guest): guest.pins or seen.get(str(guest.pid), guest.pins) for guest in host.domains}


def as_list(cpus: Set[int]) -> str:
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def cores(host: Host) -> dict[int, Set[int]]:
    """For each CPU, all the threads of its core."""
    siblings = (cpu_set(line.text) for (line,) in host.report.files(sources.SIBLINGS))
    return {cpu: core for core in siblings for cpu in core}


def pinned(host: Host) -> set[int]:
    return {cpu for own in pins(host).values() for cpu in own or ()}


def free_cpus(host: Host) -> set[int] | None:
    """The daemon's CPUs whose cores hold no vCPU. Empty if too few, and None if not known."""
    affinity, core_of, taken = of_ovs(host), cores(host), pinned(host)
    if not (affinity and affinity.seen and taken <= {*core_of}):
        return None
    free = {cpu for cpu in affinity.cpus if not core_of.get(cpu, {cpu}) & taken}
    return free if len({min(core_of.get(cpu, {cpu})) for cpu in free}) >= _FEWEST_CORES else set()


def drop_in(host: Host) -> str:
    if not host.all_domains_known or None in pins(host).values():
        raise InputError(f"It is not known for every guest where its vCPUs run. {_COLLECT}")
    if not (taken := pinned(host)):
        raise InputError("No vCPU is pinned, so no CPU is free of them. Pin the vCPUs first.")
    if (free := free_cpus(host)) is None:
        raise InputError(f"The CPUs' topology or the running ovs-vswitchd is missing. {_COLLECT}")
    if not free:
        raise InputError(
            "Fewer than two of ovs-vswitchd's cores are free of pinned vCPUs. "
            "Move vCPUs off two cores, or let ovs-vswitchd use more CPUs."
        )
    return (
        f"# Keeps Open vSwitch off the cores of the vCPUs that are pinned to {as_list(taken)}.\n"
        "[Service]\n"
        "# An empty value discards the CPUs of earlier files, to which systemd would add these.\n"
        "CPUAffinity=\n"
        f"CPUAffinity={as_list(free)}\n"
    )
