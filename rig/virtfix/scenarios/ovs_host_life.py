"""What one VM's start or stop, one route change, and idling cost Open vSwitch on a large host."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from virtfix.builds.rig import Recipe
from virtfix.core.paths import GUEST
from virtfix.measure.scenario import Case, Metric, Scenario, Trial, Variant
from virtfix.scenarios import _large_host, _on_time, _ovs_upcall, _perf
from virtfix.scenarios._large_host import Host
from virtfix.vm.guest import Guest
from virtfix.vm.machine import Machine

_SAMPLES_PER_S = 999
#: Long enough to use up the idle time that the patched daemon may have saved.
_WARM_UP_S = 6
_STATISTICS = "Open_vSwitch . other_config"


def _machine(trial: Trial) -> Machine:
    memory_mib = 1024 + trial.integer("ports") // 2 + trial.integer("routes") // 400
    machine = _ovs_upcall.machine(trial.rig, trial.kernel(), 2, trial.ovs())
    programs = (*machine.programs, _perf.PROGRAM, GUEST / "ovs-churn")
    return replace(machine, memory_mib=memory_mib, programs=programs)


@contextmanager
def _profiled(host: Host, svg: Path) -> Iterator[None]:
    guest = host.guest
    perf = guest.start(*_perf.record("cpu-clock", _SAMPLES_PER_S), "-p", host.meter.vswitchd)
    time.sleep(5)
    yield
    guest.run("kill", "-INT", perf.pid)
    perf.wait(check=False)
    _perf.draw(guest, svg.with_suffix(".folded"), svg, svg.stem)


def _events(trial: Trial, host: Host) -> dict[str, float]:
    """Each event stands alone, and is charged all the work that follows from it."""

    def add_route(number: int) -> None:
        new = _large_host.route(trial.integer("routes") + number)
        host.guest.run("ip", "route", "add", *new.split())

    kinds: dict[str, Callable[[int], None]] = {
        "start": lambda number: host.start_vm(f"new{number}"),
        "stop": lambda number: host.stop_vm(f"new{number}"),
        "route": add_route,
    }
    # The periodic update counts as idling, and would otherwise be charged to the events.
    host.vsctl(f"set {_STATISTICS}:stats-update-interval={_large_host.TIMEOUT_S * 1000}")
    host.settle()
    figures, count = {}, trial.integer("events")
    for name, event in kinds.items():
        before = host.reconfigurations()
        costs = [host.cost(partial(event, number)) for number in range(count)]
        figures[f"{name}_reconfigurations"] = (host.reconfigurations() - before) / count
        figures[f"{name}_main_ms"] = median(cost.main_ms for cost in costs)
        figures[f"{name}_vswitchd_ms"] = median(cost.vswitchd_ms for cost in costs)
        figures[f"{name}_server_ms"] = median(cost.server_ms for cost in costs)
        if trial.params["profile"]:
            with _profiled(host, trial.out / f"{name}.svg"):
                host.cost(partial(event, count))
    host.vsctl(f"remove {_STATISTICS} stats-update-interval")
    host.settle()
    return figures


def _idle(trial: Trial, host: Host) -> dict[str, float]:
    before = host.meter.read()
    time.sleep(trial.integer("idle_s"))
    used = host.meter.read() - before
    if trial.params["profile"]:
        with _profiled(host, trial.out / "idle.svg"):
            time.sleep(trial.integer("idle_s"))
    return {
        "idle_vswitchd_ms_per_s": used.vswitchd_ms / used.seconds,
        "idle_server_ms_per_s": used.server_ms / used.seconds,
        "idle_wakeups_per_min": used.wakeups * 60 / used.seconds,
    }


def _churn(trial: Trial, host: Host) -> dict[str, float]:
    """One route comes and goes all the time, as some always do in a BGP feed."""
    route = _large_host.route(trial.integer("routes") + trial.integer("events") + 1)
    job = host.guest.start("ovs-churn", "routes", route)
    time.sleep(_WARM_UP_S)
    before = host.meter.read()
    time.sleep(trial.integer("churn_s"))
    used = host.meter.read() - before
    host.guest.run("pkill", "--parent", job.pid)
    job.wait(check=False)
    host.settle()
    return {"churn_main_share": used.main_ms / 1000 / used.seconds}


def _measure(trial: Trial, guest: Guest) -> dict[str, float]:
    host = Host.start(trial, guest)
    figures = _events(trial, host) if trial.integer("events") else {}
    if trial.integer("idle_s"):
        figures |= _idle(trial, host)
    if trial.integer("churn_s"):
        figures |= _churn(trial, host)
    if trial.params["checks"]:
        figures |= _on_time.expiry(host) | _on_time.tunnel(host)
    return figures | {"vswitchd_memory_mib": host.meter.peak_mib()}


_LINUX = Recipe("linux-5.10")
_OVS = Recipe("ovs-4.0")
_MS = Metric("ms", "lower", "time")
_MS_PER_S = Metric("ms/s", "lower", "time")
_EVENTS = ("start", "stop", "route")
_FEW_PORTS = {"ports": 10, "idle_s": 0}

SCENARIO = Scenario(
    name="ovs-host-life",
    summary="What a VM's start and stop, a route change and idling cost on a large host",
    variants=(
        Variant("stock", "Linux 5.10, unpatched OVS", (_LINUX, _OVS)),
        Variant(
            "patched",
            "Linux 5.10, OVS with every default fix",
            (_LINUX, _OVS.cured("ovs-upcall", "ovs-boot-storm", "ovs-host-life")),
        ),
    ),
    pair=("stock", "patched"),
    cases=(
        Case(
            "ports",
            {
                "ports": 1000,
                "routes": 0,
                "feature": "none",
                "events": 3,
                "idle_s": 60,
                "churn_s": 0,
                "checks": True,
                "profile": False,
            },
        ),
        Case("small", _FEW_PORTS),
        Case("routes", {**_FEW_PORTS, "routes": 100_000, "churn_s": 60}),
        Case("tunnels", {**_FEW_PORTS, "routes": 100_000, "churn_s": 60, "feature": "tunnels"}),
        Case("qos", {"feature": "qos"}),
        Case("bond", {"feature": "bond"}),
    ),
    metrics={
        **{
            f"{event}_{part}_ms": _MS
            for part in ("main", "vswitchd", "server")
            for event in _EVENTS
        },
        **{f"{event}_reconfigurations": Metric("count", "lower") for event in _EVENTS},
        "churn_main_share": Metric("ratio", "lower", "time"),
        "idle_vswitchd_ms_per_s": _MS_PER_S,
        "idle_server_ms_per_s": _MS_PER_S,
        "idle_wakeups_per_min": Metric("wakeups", "lower"),
        "stale_tunnels": Metric("count", "lower"),
        "tunnel_follows_ms": _MS,
        "rule_expiry_late_ms": _MS,
        "flow_expiry_late_ms": _MS,
        "vswitchd_memory_mib": Metric("MiB", "lower"),
    },
    machine=_machine,
    measure=_measure,
    allowed={
        "ports": range(1, 10_001),
        "routes": range(2_000_001),
        "feature": _large_host.FEATURES,
        "events": range(101),
        "idle_s": range(3601),
        "churn_s": range(3601),
    },
    supporting=True,
)
