"""Under per-CPU dispatch, what a flood of misses leaves to other traffic on the same CPU."""

from dataclasses import replace
from statistics import median

from virtfix.errors import RigError
from virtfix.measure.scenario import Case, Metric, Scenario, Trial, Variant
from virtfix.scenarios import _ovs_upcall as shared
from virtfix.scenarios._ovs_stats import ip_batch
from virtfix.scenarios._waiting import happens
from virtfix.vm.guest import Guest

_CPU = 1
_COUNT = 100
#: On a slow host a full queue lasts minutes, and a packet that waits in it is not lost.
_SPACED = {"count": _COUNT, "gap_ms": 50, "cpu": _CPU, "patience_ms": 280_000}
#: Three quarters of what a socket holds, and three times as much as it holds.
_SMALL_BURST = 5000
_LARGE_BURST = 20_000
_PATIENCE_S = 120
_DRAIN_S = 270


def _flood(switch: shared.Switch) -> dict[str, float]:
    """The link protocols arrive on the flooded port itself, as they do on an uplink."""
    flood = switch.flood(_CPU, "shared")
    before = switch.datapath()
    jobs = {
        "lacp": switch.start_sending("shared", "out", **_SPACED, **{"as": "lacp"}),
        "bfd": switch.start_sending("shared", "out", **_SPACED, **{"as": "bfd"}),
        # It starts last, and so shows when all have been sent.
        "quiet": switch.start_sending("quiet", "out", **_SPACED),
    }
    sent = "/sys/class/net/quiet/statistics/rx_packets"
    if not happens(lambda: int(switch.guest.read(sent)) >= _COUNT, _PATIENCE_S, pause_s=1):
        raise RigError("The quiet port's packets were never sent.", switch.guest.command_log)
    switch.stop_sending(flood)
    # The queue is first in, first out.
    if not happens(lambda: switch.send(cpu=_CPU, patience_ms=1000).delivered, _DRAIN_S, pause_s=1):
        raise RigError("The queue never drained after the flood.", switch.guest.command_log)
    switch.guest.run("kill", "-USR1", *(job.pid for job in jobs.values()), check=False)
    traffic = {name: shared.Traffic.of(job) for name, job in jobs.items()}
    figures = {f"{name}_delivered": each.delivered / each.sent for name, each in traffic.items()}
    if delays := traffic["quiet"].delays_us:
        figures["quiet_delivery_ms"] = median(delays) / 1000
    return figures | {"flood_lost": switch.datapath().lost - before.lost}


def _bursts(switch: shared.Switch) -> dict[str, float]:
    """One flow, all of it through a handler. The last burst must find the overflow forgotten."""
    switch.configure({"flow-limit": 0})
    first, large, last = (
        switch.send(count=count, flows=1, cpu=_CPU, patience_ms=10_000)
        for count in (_SMALL_BURST, _LARGE_BURST, _SMALL_BURST)
    )
    return {
        "burst_lost": sum(burst.sent - burst.delivered for burst in (first, last)),
        "reordered": sum(burst.reordered for burst in (first, large, last)),
    }


def _wakeups(switch: shared.Switch) -> dict[str, float]:
    traffic = switch.send(count=100, gap_ms=50, lockstep=True, settle_ms=1000, watch=switch.pid)
    return {"wakeups_per_upcall": sum(each.wakeups for each in traffic.handlers) / traffic.sent}


def _measure(trial: Trial, guest: Guest) -> dict[str, float]:
    guest.modprobe("tun")
    guest.run("sysctl", "-w", "net.ipv6.conf.default.disable_ipv6=1")
    ip_batch(guest, "tuntap add shared mode tap multi_queue", "link set shared up")
    taps = ("tap0", "quiet", "shared")
    switch = shared.Switch.start(guest, trial.ovs(), {"flow-limit": 200_000}, taps)
    if not switch.datapath().per_cpu:
        raise RigError("The datapath does not dispatch upcalls by CPU.", guest.command_log)
    return _wakeups(switch) | _flood(switch) | _bursts(switch)


_DELIVERED = Metric("ratio", "higher")
_PACKETS = Metric("packets", "lower")

SCENARIO = Scenario(
    name="ovs-fair-share",
    summary="A quiet port, LACP and BFD on a CPU that another port floods with misses",
    variants=(
        Variant(
            "stock",
            "Linux with per-CPU dispatch as upstream has it, unpatched OVS",
            (replace(shared.LINUX, fixes=("upcall-per-cpu-kernel",)), shared.OVS),
        ),
        Variant(
            "patched",
            "Patched kernel module, unpatched OVS",
            (shared.LINUX.cured("ovs-fair-share"), shared.OVS),
        ),
    ),
    pair=("stock", "patched"),
    cases=(Case("flood", {"cpus": 4}),),
    metrics={
        "quiet_delivered": _DELIVERED,
        "lacp_delivered": _DELIVERED,
        "bfd_delivered": _DELIVERED,
        "quiet_delivery_ms": Metric("ms", "lower", "time"),
        "flood_lost": _PACKETS,
        "burst_lost": _PACKETS,
        "reordered": _PACKETS,
        "wakeups_per_upcall": Metric("ratio", "lower"),
    },
    machine=shared.machine_of,
    measure=_measure,
    allowed={"cpus": range(2, 65)},
    supporting=True,
)
