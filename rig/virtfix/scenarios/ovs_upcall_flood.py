"""What one wakeup per upcall costs under load: set-up rate, order, and isolation between ports."""

import json
from statistics import median

from virtfix.errors import RigError
from virtfix.measure.scenario import Case, Metric, Scenario, Trial
from virtfix.scenarios import _ovs_upcall as shared
from virtfix.vm.guest import Guest

_MIN_ROUNDS = 3
#: One burst may take under a second, which is too short to compare.
_MIN_SECONDS = 15
_RECIRCULATED_BURSTS = 4
_FLOOD_CPU = 1
_DETOUR = ",".join(["resubmit(,9)"] * 300)


def _setup_rate(trial: Trial, switch: shared.Switch) -> dict[str, float]:
    """Bursts of new flows into one port, each small enough for one socket's buffer."""
    rates: list[float] = []
    lost, used, seconds = 0, [], 0.0
    while len(rates) < _MIN_ROUNDS or seconds < _MIN_SECONDS:
        switch.purge()
        traffic = switch.send(count=trial.integer("packets"), cpu=_FLOOD_CPU, watch=switch.pid)
        if (flows := switch.datapath().flows) < traffic.delivered / 2:
            message = f"Only {flows} flows are left of the {traffic.delivered} that were set up."
            raise RigError(message, switch.guest.command_log)
        rates.append(traffic.delivered / traffic.seconds)
        seconds += traffic.seconds
        lost += traffic.sent - traffic.delivered
        used.append(sum(thread.wakeups > 0 for thread in traffic.handlers))
    (trial.out / "rates.json").write_text(json.dumps(rates))
    return {"setups_per_s": median(rates), "lost_upcalls": lost, "handlers_used": min(used)}


def _order(trial: Trial, switch: shared.Switch) -> dict[str, float]:
    """With no flow in the datapath, every packet of a burst goes through a handler."""
    switch.configure({"flow-limit": 0})
    before = switch.datapath()
    traffic = switch.send(
        count=trial.integer("packets"), flows=trial.integer("flows"), cpu=_FLOOD_CPU
    )
    if switch.datapath().hit != before.hit:
        raise RigError("Packets hit a flow in spite of flow-limit=0.", switch.guest.command_log)
    return {"reordered": traffic.reordered, "lost_upcalls": traffic.sent - traffic.delivered}


def _recirculation(trial: Trial, switch: shared.Switch) -> dict[str, float]:
    """As `_order`, but each packet goes through connection tracking, and so misses twice."""
    switch.forward("ip,actions=ct(table=1)", "table=1,actions=out")
    bursts = [_order(trial, switch) for _ in range(_RECIRCULATED_BURSTS)]
    switch.forward("actions=out")
    return {metric: sum(burst[metric] for burst in bursts) for metric in bursts[0]}


def _isolation(trial: Trial, switch: shared.Switch) -> dict[str, float]:
    """Spaced misses on one port, while a flood on another is overflowing its queues."""
    lost = switch.datapath().lost
    flood = switch.flood(_FLOOD_CPU)
    if switch.datapath().lost == lost:
        # Several handlers can keep up with one sender, so its misses must cost them more.
        switch.stop_sending(flood)
        switch.forward(f"priority=2,in_port=tap0,actions={_DETOUR},out", "priority=1,actions=out")
        flood = switch.flood(_FLOOD_CPU)
    overflowing = switch.datapath()
    near, far = (
        switch.start_sending(tap, count=50, gap_ms=100, cpu=cpu, patience_ms=3000)
        for tap, cpu in (("tap1", _FLOOD_CPU), ("tap2", _FLOOD_CPU + 1))
    )
    quiet = {"same_cpu": shared.Traffic.of(near), "other_cpu": shared.Traffic.of(far)}
    switch.stop_sending(flood)
    switch.forward("actions=out")

    figures: dict[str, float] = {"flood_lost": switch.datapath().lost - overflowing.lost}
    for where, traffic in quiet.items():
        figures[f"quiet_delivered_{where}"] = traffic.delivered / traffic.sent
        if traffic.delays_us:
            figures[f"quiet_delivery_us_{where}"] = median(traffic.delays_us)
    return figures


_WORKLOADS = {
    "setup": _setup_rate,
    "order": _order,
    "recirculation": _recirculation,
    "isolation": _isolation,
}


def measure(trial: Trial, guest: Guest) -> dict[str, float]:
    settings = {"n-handler-threads": trial.integer("handlers"), "flow-limit": 200_000}
    switch = shared.Switch.start(guest, trial.ovs(), settings, ("tap0", "tap1", "tap2"))
    return _WORKLOADS[str(trial.params["workload"])](trial, switch)


SCENARIO = Scenario(
    name="ovs-upcall-flood",
    summary="Flow set-up, packet order and a quiet port under a flood of misses",
    variants=(shared.STOCK, shared.USERSPACE, shared.PATCHED),
    pair=("stock", "userspace"),
    cases=(
        Case(
            "setup", {"workload": "setup", "handlers": 72, "cpus": 8, "packets": 3000, "flows": 1}
        ),
        # Zero leaves the number to ovs-vswitchd, which makes the stock herd a small one.
        Case("setup-default-handlers", {"handlers": 0}),
        Case("one-flow", {"workload": "order"}),
        Case("many-flows", {"workload": "order", "flows": 32}),
        Case("recirculated", {"workload": "recirculation", "handlers": 0, "packets": 2000}),
        Case("quiet-port", {"workload": "isolation"}),
    ),
    metrics={
        "setups_per_s": Metric("flows/s", "higher", "time"),
        "handlers_used": Metric("threads", "higher"),
        "lost_upcalls": Metric("packets", "lower"),
        "reordered": Metric("packets", "lower"),
        "flood_lost": Metric("packets", "lower"),
        "quiet_delivered_same_cpu": Metric("ratio", "higher"),
        "quiet_delivered_other_cpu": Metric("ratio", "higher"),
        "quiet_delivery_us_same_cpu": Metric("us", "lower", "time"),
        "quiet_delivery_us_other_cpu": Metric("us", "lower", "time"),
    },
    machine=shared.machine_of,
    measure=measure,
    allowed={
        "workload": tuple(_WORKLOADS),
        "handlers": range(1025),
        "cpus": range(3, 65),
        "packets": range(1, 5001),
        "flows": range(1, 5001),
    },
    shares_boots=True,
    supporting=True,
)
