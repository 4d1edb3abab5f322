"""Taps are created, set up and added to a bridge one at a time, as when a host's VMs all start."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from virtfix.builds import programs
from virtfix.builds.rig import Recipe, Rig
from virtfix.errors import RigError
from virtfix.measure.scenario import Case, Metric, Scenario, Trial, Variant
from virtfix.profiling import flamegraph
from virtfix.scenarios import _ovs_stats, _perf
from virtfix.scenarios._ovs_stats import PATCHED_KERNEL, PATCHED_OVS, STOCK_KERNEL, STOCK_OVS
from virtfix.vm.guest import Guest
from virtfix.vm.machine import Machine
from virtfix.workloads.ovs import guest as ovs_guest
from virtfix.workloads.ovs import netlink
from virtfix.workloads.ovs.usage import Meter

STATISTICS_INTERVAL_S = 5
SAMPLES_PER_S = 49
FOLDED = "stacks.folded"
#: ovs-storm sends this type of frame, and listens on this port.
_PROBE_FLOW = "priority=1,dl_type=0x88b5,actions=output:60000"
_STORM_TIMEOUT_S = 4 * 3600
_ADDRESSES_SETTLE_S = 2
#: Paced work waits up to 10 ms for each interface, and for each of a tap's three IPv6 routes.
_PACED_S_PER_TAP = 0.04


@dataclass
class Storm:
    """A fresh ovs-vswitchd with an empty bridge."""

    trial: Trial
    guest: Guest
    pid: int
    #: The process that keeps the taps open, once they exist.
    holder: int | None = None

    def command(self, forward: bool = False) -> tuple[object, ...]:
        taps = "open" if self.trial.params["carrier"] else "closed"
        ports, client = self.trial.params["ports"], self.trial.params["client"]
        return "ovs-storm", "br0", ports, client, taps, "forward" if forward else "silent"

    def check(self, output: str) -> None:
        """Every tap must have become a port, and show the state that it was given."""
        self.holder = int(_figures(output, "holder")[0])
        listing = self.guest.run(*_ovs_stats.list_interfaces("ofport", "admin_state", "link_state"))
        rows = _ovs_stats.interfaces(listing.stdout)
        state = "up" if self.trial.params["carrier"] else "down"
        for name in (f"tap{number}" for number in range(self.trial.integer("ports"))):
            row = rows[name]
            if (row["ofport"] or 0) < 1 or (row["admin_state"], row["link_state"]) != ("up", state):
                raise RigError(f"The storm left a port like this: {row}", self.guest.command_log)

    def cpu_ms(self) -> tuple[float, float]:
        """The time that the main thread has run, and that all threads have."""
        used = Meter.of(self.guest).read()
        return used.main_ms, used.vswitchd_ms


@contextmanager
def _fresh(trial: Trial, guest: Guest) -> Iterator[Storm]:
    guest.modprobe("tun")
    storm = Storm(trial, guest, ovs_guest.start(guest, trial.ovs()))
    guest.run("ovs-vsctl", "add-br", "br0")
    guest.run("ovs-ofctl", "del-flows", "br0")
    guest.run("ovs-ofctl", "add-flow", "br0", _PROBE_FLOW)
    yield storm
    ovs_guest.stop(guest)
    links = re.findall(r"^(tap\d+|sink) ", guest.run("ip", "-brief", "link").stdout, re.MULTILINE)
    # As a group they go at once. Singly, each waits for RCU.
    _ovs_stats.ip_batch(guest, *(f"link set {name} group 1" for name in links), "link del group 1")
    guest.run("kill", storm.holder)
    guest.run("ovs-dpctl", "del-dp", "ovs-system")
    guest.run("rm", "/etc/openvswitch/conf.db")


def _figures(output: str, name: str) -> list[float]:
    return [float(text) for text in re.findall(rf"^{name} (\S+)$", output, re.MULTILINE)]


def _counts(storm: Storm) -> dict[str, float]:
    ports = storm.trial.integer("ports")
    with netlink.counter(storm.guest) as counter:
        started = time.monotonic()
        busy, output = counter.during(storm.pid, *storm.command(), timeout_s=_STORM_TIMEOUT_S)
        intervals = 1 + (time.monotonic() - started) // STATISTICS_INTERVAL_S
        # The last taps' addresses settle, and then paced work follows. That is the storm's doing,
        # so it counts there and not as idling.
        tail_s = _ADDRESSES_SETTLE_S + max(1, ports * _PACED_S_PER_TAP)
        tail, _ = counter.during(storm.pid, "sleep", tail_s)
        storm.check(output)
        # Long enough to hold one whole update, wherever in the interval it starts.
        idle, _ = counter.during(storm.pid, "sleep", 1.5 * STATISTICS_INTERVAL_S + ports / 100)
    return {
        "netlink_requests_per_port": (busy.requests + tail.requests) / ports,
        "netlink_reply_bytes_per_port": busy.bytes_besides_statistics_dumps / ports,
        "inet6_stats_sums_per_port": busy.inet6_sums / ports,
        "statistics_dumps_per_interval": busy.statistics_dumps / intervals,
        "idle_requests_per_interval": idle.busiest_window(0.9 * STATISTICS_INTERVAL_S),
    }


def _times(storm: Storm) -> dict[str, float]:
    forward = bool(storm.trial.params["carrier"])
    before = storm.cpu_ms()
    output = storm.guest.run(*storm.command(forward), timeout_s=_STORM_TIMEOUT_S).stdout
    after = storm.cpu_ms()
    storm.check(output)
    (storm.trial.out / "storm.txt").write_text(output)
    return {
        "main_thread_cpu_ms": after[0] - before[0],
        "vswitchd_cpu_ms": after[1] - before[1],
        "storm_s": _figures(output, "storm")[0] / 1000,
        "vswitchd_memory_mib": Meter.of(storm.guest).peak_mib(),
        **({"port_ready_ms": median(_figures(output, "ready"))} if forward else {}),
    }


def _profile(storm: Storm) -> dict[str, float]:
    """Sample the whole guest, except while it idles."""
    guest, trial = storm.guest, storm.trial
    record = (*_perf.record("cpu-clock:I", SAMPLES_PER_S), "-a", "--", *storm.command())
    storm.check(guest.run(*record, timeout_s=_STORM_TIMEOUT_S).stdout)
    title = f"{trial.variant.name}: {trial.params['ports']} ports"
    stacks = _perf.draw(guest, trial.out / FOLDED, trial.out / "flamegraph.svg", title)
    if not trial.variant.options.get("frame_pointers", True):
        return {}
    return {"bridge_run_share": flamegraph.share(stacks, "bridge_run")}


#: Each is a storm of its own, so that no probe disturbs a time, and a parameter that switches it.
_PASSES: Mapping[str, Callable[[Storm], dict[str, float]]] = {
    "counts": _counts,
    "times": _times,
    "profile": _profile,
}


def _machine(trial: Trial) -> Machine:
    storm = programs.build(trial.rig, "ovs-storm", ["rig/guest/ovs-storm.c"])
    tools = (storm, netlink.program(trial.rig), _perf.PROGRAM)
    memory_mib = 1024 * (1 + trial.integer("ports") // 1000)
    machine = Machine(trial.kernel(), memory_mib=memory_mib, programs=tools)
    return ovs_guest.install(machine, trial.ovs())


def _measure(trial: Trial, guest: Guest) -> dict[str, float]:
    values: dict[str, float] = {}
    for name, run in _PASSES.items():
        if trial.params[name]:
            with _fresh(trial, guest) as storm:
                values |= run(storm)
    return values


def _draw_differences(rig: Rig, out: Path) -> None:
    for patched in out.glob(f"patched/*/1/{FOLDED}"):
        case = patched.parent.parent.name
        if (stock := out / "stock" / case / "1" / FOLDED).exists():
            before, after = flamegraph.read_folded(stock), flamegraph.read_folded(patched)
            title = "stock, in blue where patched does less"
            flamegraph.draw_difference(before, after, patched.with_name("difference.svg"), title)


_PER_PORT = Metric("per port", "lower")
_MS = Metric("ms", "lower", "time")

SCENARIO = Scenario(
    name="ovs-boot-storm",
    summary="What ovs-vswitchd asks of the kernel while ports are added one at a time",
    variants=(
        Variant(
            "legacy",
            "Linux 5.10, Debian's OVS 2.15",
            (STOCK_KERNEL, Recipe("ovs-2.15", reference=True)),
            {"frame_pointers": False},
        ),
        Variant("stock", "Linux 5.10, unpatched OVS", (STOCK_KERNEL, STOCK_OVS)),
        Variant("kernel", "Patched Linux 5.10, unpatched OVS", (PATCHED_KERNEL, STOCK_OVS)),
        Variant("userspace", "Debian's 5.10, patched OVS", (Recipe("linux-5.10"), PATCHED_OVS)),
        Variant("patched", "Patched Linux 5.10, patched OVS", (PATCHED_KERNEL, PATCHED_OVS)),
        Variant(
            "upstream",
            "Debian's 6.1, unpatched OVS",
            (Recipe("linux-6.1", reference=True), STOCK_OVS),
        ),
    ),
    pair=("stock", "patched"),
    cases=(
        Case(
            "storm",
            {"ports": 200, "carrier": True, "client": "vsctl", **dict.fromkeys(_PASSES, True)},
        ),
        Case("100-ports", {"ports": 100, "times": False, "profile": False}, ("stock", "patched")),
        Case("400-ports", {"ports": 400, "times": False, "profile": False}, ("patched",)),
    ),
    metrics={
        "netlink_requests_per_port": _PER_PORT,
        "netlink_reply_bytes_per_port": Metric("bytes", "lower"),
        "inet6_stats_sums_per_port": _PER_PORT,
        "statistics_dumps_per_interval": Metric("dumps", "lower"),
        "idle_requests_per_interval": Metric("requests", "lower"),
        "main_thread_cpu_ms": _MS,
        "vswitchd_cpu_ms": _MS,
        "port_ready_ms": _MS,
        "storm_s": Metric("s", "lower", "time"),
        "vswitchd_memory_mib": Metric("MiB", "lower"),
        "bridge_run_share": Metric("ratio", "lower", "time"),
    },
    machine=_machine,
    measure=_measure,
    allowed={"ports": range(1, 10_001), "client": ("vsctl", "rpc")},
    shares_boots=True,
    finish=_draw_differences,
    times_only={"counts": False, "profile": False},
)
