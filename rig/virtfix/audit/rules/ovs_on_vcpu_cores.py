from collections.abc import Set
from functools import partial

from virtfix.audit import affinity as cpus
from virtfix.audit import platforms, sources
from virtfix.audit.affinity import Affinity
from virtfix.audit.domain import Domain
from virtfix.audit.host import Host
from virtfix.audit.lines import Line
from virtfix.audit.rule import TALK, Rule, Verdict, affected, likely, ok, over_guests, unknown

_COLLECT = 'cp --parents --no-preserve=mode "/proc/$(pidof -s ovs-vswitchd)/status" REPORT'


def _advice(host: Host) -> str:
    if (free := cpus.free_cpus(host)) is None:
        return ""
    if not free:
        return " Fewer than two of its cores are free of vCPUs."
    return f" On this host, CPUAffinity={cpus.as_list(free)} would keep it off them."


def _judge_guest(
    pins: dict[int, dict[int, Line] | None],
    affinity: Affinity | None,
    cores: dict[int, Set[int]],
    advice: str,
    host: Host,
    guest: Domain,
) -> Verdict:
    if (own := pins[id(guest)]) is None:
        reason = "It is not known whether a guest's vCPUs are pinned."
        return unknown(reason, guest.line, guests=[guest], collect=[platforms.pins(guest)])
    if not own:
        return ok("A guest's vCPUs are not pinned.", guest.line)
    first = next(iter(own.values()))
    running = any(found and found.vswitchd for found in host.report.files(sources.PROCESSES))
    if not (
        running
        or host.ovs
        or host.report.lines(sources.OVS_COVERAGE)
        or (affinity and affinity.seen)
    ):
        reason = "vCPUs are pinned, but it is not known whether Open vSwitch runs."
        return unknown(reason, first, guests=[guest], collect=[sources.PROCESSES, _COLLECT])
    if not affinity:
        reason = "vCPUs are pinned, and by default ovs-vswitchd runs on every CPU."
        return likely(reason, first, guests=[guest], collect=[_COLLECT])
    for cpu, line in own.items():
        if any(map(affinity.allows, cores.get(cpu, {cpu}))):
            reason = f"ovs-vswitchd may run on the cores of pinned vCPUs.{advice}"
            if affinity.seen:
                return affected(reason, affinity.line, line, guests=[guest])
            return likely(reason, affinity.line, line, guests=[guest], collect=[_COLLECT])
    return ok("ovs-vswitchd is kept off the CPUs of pinned vCPUs.", affinity.line, first)


def _judge(host: Host) -> Verdict:
    if host.no_ovs_datapath:
        return ok("Open vSwitch is not running.", host.no_ovs_datapath)
    facts = cpus.pins(host), cpus.of_ovs(host), cpus.cores(host), _advice(host)
    return over_guests(host, host.domains, partial(_judge_guest, *facts))


RULE = Rule(
    id="ovs-on-vcpu-cores",
    title="Open vSwitch's threads may run on pinned vCPUs' cores",
    judge=_judge,
    cost="A handler that wakes on a vCPU's CPU ends that vCPU's halt polling, and a pinned vCPU "
    "cannot move away. `virtfix prove ovs-halt-poll` counts such polls.",
    source=TALK,
    remedy="Give ovs-vswitchd's systemd unit a drop-in with CPUAffinity= set to cores that hold no "
    "vCPU: two at least, and some in each NUMA node. `virtfix audit --drop-in` writes one. "
    "Then restart it, which interrupts new flows. "
    "It sizes its threads by those CPUs, so too few of them limit the rate of upcalls.",
)
