"""A hypervisor with many ports and routes, and the events of its daily life."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address
from itertools import islice

from virtfix.errors import RigError
from virtfix.measure.scenario import Trial
from virtfix.scenarios._ovs_stats import interfaces, ip_batch, list_interfaces
from virtfix.vm.guest import Guest
from virtfix.workloads.ovs import guest as ovs_guest
from virtfix.workloads.ovs.usage import Meter, Usage

FEATURES = ("none", "qos", "bond", "tunnels")
#: The two ways out of the host, and the gateway behind each.
UPLINKS = {"uplink0": "192.0.2.1", "uplink1": "198.51.100.1"}
TUNNELS = 100
#: The tunnels end in this network, which only the default route covers.
FAR_ENDS = "203.0.113"
TIMEOUT_S = 4 * 3600
_FIRST_ROUTE = IPv4Address("11.0.0.0")
_PER_COMMAND = 500
_ROUTES_PER_BATCH = 20_000
#: Paced work waits up to 10 ms for each interface, and addresses take a while to settle.
_PACED_S_PER_PORT = 0.011
_SETTLE_S = 3
#: Tunnels make the daemon dump the routes, and the next dump waits 50 times as long.
_PACED_S_PER_ROUTE = 0.0005
_QUIET_SHARE = 0.3


def route(number: int) -> str:
    return f"{_FIRST_ROUTE + 256 * number}/24 via {UPLINKS['uplink0']}"


def _in_parts(lines: Iterable[str], size: int) -> Iterable[list[str]]:
    rest = iter(lines)
    return iter(lambda: list(islice(rest, size)), [])


@dataclass(frozen=True)
class Host:
    guest: Guest
    meter: Meter
    #: The longest that paced work waits.
    paced_s: float
    #: What a VM's port is given besides its tag.
    port_settings: str

    @classmethod
    def start(cls, trial: Trial, guest: Guest) -> "Host":
        """The links and routes come first, since stock would reload its routes for each."""
        ports, feature = trial.integer("ports"), trial.params["feature"]
        _make_links(guest, ports, trial.integer("routes"))
        ovs_guest.start(guest, trial.ovs(), timeout_s=TIMEOUT_S)
        guest.run("ovs-vsctl", "add-br", "br0", timeout_s=TIMEOUT_S)
        settings = ""
        if feature == "qos":
            create = "set Port br0 qos=@q -- --id=@q create QoS type=linux-htb"
            qos = guest.run("ovs-vsctl", *create.split(), "other_config:max-rate=1000000000")
            settings = f"qos={qos.stdout.strip()}"
        routes_s = trial.integer("routes") * _PACED_S_PER_ROUTE if feature == "tunnels" else 0
        host = cls(guest, Meter.of(guest), max(ports * _PACED_S_PER_PORT, routes_s), settings)
        commands = [host._adding(f"vm{number}") for number in range(ports)]
        if feature == "bond":
            commands.append("add-bond br0 bond member0 member1 bond_mode=balance-slb")
        if feature == "tunnels":
            commands += (
                f"add-port br0 tunnel{n} -- set Interface tunnel{n} type=vxlan"
                f" options:remote_ip={FAR_ENDS}.{n + 1}"
                for n in range(TUNNELS)
            )
        for part in _in_parts(commands, _PER_COMMAND):
            host.vsctl(" -- ".join(part))
        host.settle()
        rows = interfaces(guest.run(*list_interfaces("ofport"), timeout_s=TIMEOUT_S).stdout)
        if failed := [name for name, row in rows.items() if (row["ofport"] or 0) < 1]:
            raise RigError(f"{failed[0]} did not become a port.", guest.command_log)
        return host

    def vsctl(self, command: str) -> str:
        return self.guest.run("ovs-vsctl", *command.split(), timeout_s=TIMEOUT_S).stdout.strip()

    def reconfigurations(self) -> int:
        return ovs_guest.counter(self.guest, "bridge_reconfigure", TIMEOUT_S)

    def _adding(self, name: str) -> str:
        return f"add-port br0 {name} tag=7 {self.port_settings}"

    def start_vm(self, name: str) -> None:
        self.guest.run("ip", "link", "add", name, "type", "dummy")
        self.guest.run("ip", "link", "set", name, "up")
        self.vsctl(self._adding(name))
        if "ovs-system" not in self.guest.run("ip", "link", "show", name).stdout:
            raise RigError(f"{name} did not join the datapath.", self.guest.command_log)

    def stop_vm(self, name: str) -> None:
        self.vsctl(f"del-port br0 {name}")
        self.guest.run("ip", "link", "del", name)

    def settle(self) -> None:
        """Returns when the daemon has done all that the last event calls for, even if paced."""
        time.sleep(_SETTLE_S + self.paced_s)
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline:
            before = self.meter.read()
            time.sleep(1)
            used = self.meter.read() - before
            if used.main_ms < _QUIET_SHARE * 1000 * used.seconds:
                return
        raise RigError("ovs-vswitchd never fell idle.", self.guest.command_log)

    def cost(self, event: Callable[[], object]) -> Usage:
        before = self.meter.read()
        event()
        self.settle()
        return self.meter.read() - before


def _make_links(guest: Guest, ports: int, routes: int) -> None:
    guest.modprobe("dummy", "numdummies=0")
    # Solicitations come in ever rarer waves, and would change the counters in only some minutes.
    guest.put("/proc/sys/net/ipv6/conf/default/router_solicitations", "0")
    names = (*UPLINKS, "member0", "member1", *(f"vm{number}" for number in range(ports)))
    for part in _in_parts((f"link add {name} up type dummy" for name in names), _PER_COMMAND):
        ip_batch(guest, *part)
    ip_batch(
        guest,
        *(f"addr add {IPv4Address(via) + 1}/24 dev {name}" for name, via in UPLINKS.items()),
        f"route add default via {UPLINKS['uplink0']}",
    )
    for part in _in_parts((f"route add {route(n)}" for n in range(routes)), _ROUTES_PER_BATCH):
        ip_batch(guest, *part)
