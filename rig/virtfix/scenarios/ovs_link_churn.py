"""A stream of events for a link that is not a port: what it costs, and how soon OVS retries."""

import time

from virtfix.builds.rig import Recipe
from virtfix.core.paths import GUEST
from virtfix.measure.scenario import Case, Metric, Scenario, Trial, Variant
from virtfix.scenarios._ovs_stats import PATCHED_OVS, STOCK_OVS, ip_batch
from virtfix.vm.guest import Guest
from virtfix.vm.machine import Machine
from virtfix.workloads.ovs import guest as ovs_guest
from virtfix.workloads.ovs.usage import Meter

#: Long enough to use up the idle time that the patched daemon may have saved.
_WARM_UP_S = 6
_MEASURED_S = 20
_RETRIES = 5
_SETUP_TIMEOUT_S = 3600


def _machine(trial: Trial) -> Machine:
    return ovs_guest.install(Machine(trial.kernel(), programs=(GUEST / "ovs-churn",)), trial.ovs())


def _add_ports(guest: Guest, ports: int) -> None:
    """Each is up, and so has link-local routes. `vlan` asks for an MTU that `trunk` forbids."""
    names = [f"port{number}" for number in range(ports)]
    ip_batch(
        guest,
        *(f"link add {name} up type dummy" for name in names),
        "link add noise up type dummy",
        "link add trunk type dummy",
        "link add link trunk name vlan type vlan id 7",
    )
    commands = ("add-br br0", *(f"add-port br0 {name}" for name in (*names, "vlan")))
    guest.run("ovs-vsctl", *" -- ".join(commands).split(), timeout_s=_SETUP_TIMEOUT_S)


def _retry_ms(guest: Guest, mtu: int) -> float:
    guest.run("ovs-vsctl", "set", "Interface", "vlan", f"mtu_request={mtu}")
    return float(guest.run("ovs-churn", "retry", "trunk", "vlan", mtu).stdout)


def _measure(trial: Trial, guest: Guest) -> dict[str, float]:
    guest.modprobe("8021q")
    guest.modprobe("dummy", "numdummies=0")
    ovs_guest.start(guest, trial.ovs())
    meter = Meter.of(guest)
    _add_ports(guest, trial.integer("ports"))
    guest.start("ovs-churn", "events", "noise")
    time.sleep(_WARM_UP_S)

    count, before = ovs_guest.counter(guest, "bridge_reconfigure"), meter.read()
    time.sleep(_MEASURED_S)
    used = meter.read() - before
    count = ovs_guest.counter(guest, "bridge_reconfigure") - count
    retries_ms = [_retry_ms(guest, 2000 + attempt) for attempt in range(_RETRIES)]
    return {
        "main_thread_share": used.main_ms / 1000 / used.seconds,
        "reconfigurations": count,
        "slowest_retry_ms": max(retries_ms),
    }


_LINUX = Recipe("linux-5.10")

SCENARIO = Scenario(
    name="ovs-link-churn",
    summary="What events for an unrelated link cost ovs-vswitchd, and how soon it retries",
    variants=(
        Variant("stock", "Linux 5.10, unpatched OVS", (_LINUX, STOCK_OVS)),
        Variant("patched", "Linux 5.10, patched OVS", (_LINUX, PATCHED_OVS)),
    ),
    pair=("stock", "patched"),
    cases=(Case("large", {"ports": 300}), Case("small", {"ports": 10})),
    metrics={
        "main_thread_share": Metric("ratio", "lower", "time"),
        "reconfigurations": Metric("count", "lower"),
        "slowest_retry_ms": Metric("ms", "lower", "time"),
    },
    machine=_machine,
    measure=_measure,
    allowed={"ports": range(1, 2001)},
    supporting=True,
)
