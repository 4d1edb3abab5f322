"""What a daemon that saves work must still do on time: expire flows, and follow routes."""

import time
from collections.abc import Callable
from statistics import median

from virtfix.errors import RigError
from virtfix.scenarios._large_host import FAR_ENDS, UPLINKS, Host
from virtfix.scenarios._ovs_stats import ip_batch
from virtfix.scenarios._ovs_upcall import Switch
from virtfix.scenarios._waiting import happens

_RULE_TIMEOUT_S = 4
#: The default of other_config:max-idle.
_FLOW_TIMEOUT_S = 10
_EXPIRY_PATIENCE_S = 30
#: Stock takes minutes to read a million routes.
_TUNNEL_PATIENCE_S = 900
_PAUSE_S = 0.1


def _seconds_until(holds: Callable[[], bool], patience_s: float) -> float:
    started = time.monotonic()
    happens(holds, patience_s, _PAUSE_S)
    return time.monotonic() - started


def expiry(host: Host) -> dict[str, float]:
    """Neither is watched through ovs-vswitchd, since asking would wake it."""
    guest = host.guest
    switch = Switch(guest, host.meter.vswitchd)
    ip_batch(
        guest,
        "link add probe type veth peer name sender",
        *(f"link set {name} addrgenmode none" for name in ("probe", "sender")),
        *(f"link set {name} up" for name in ("probe", "sender")),
        "addr add 10.9.9.1/24 dev sender",
        "neigh add 10.9.9.2 lladdr 02:00:00:00:00:02 dev sender",
    )
    host.vsctl("add-port br0 probe tag=8")
    host.settle()
    guest.run("ping", "-c1", "-W0.01", "10.9.9.2", check=False)
    if not happens(lambda: switch.datapath().flows, _FLOW_TIMEOUT_S, _PAUSE_S):
        raise RigError("A packet set up no flow in the datapath.", guest.command_log)
    flow_s = _seconds_until(lambda: switch.datapath().flows == 0, _EXPIRY_PATIENCE_S)

    guest.start("ovs-ofctl", "--pidfile", "monitor", "br0", "watch:")
    host.settle()
    guest.run("ovs-appctl", "-t", "ovs-ofctl", "ofctl/set-output-file", "/run/rules.txt")
    guest.run("ovs-ofctl", "add-flow", "br0", f"udp,hard_timeout={_RULE_TIMEOUT_S},actions=drop")
    rule_s = _seconds_until(
        lambda: "reason=hard" in guest.read("/run/rules.txt"), _EXPIRY_PATIENCE_S
    )
    guest.run("ovs-appctl", "-t", "ovs-ofctl", "exit")
    return {
        "flow_expiry_late_ms": max(flow_s - _FLOW_TIMEOUT_S, 0) * 1000,
        "rule_expiry_late_ms": max(rule_s - _RULE_TIMEOUT_S, 0) * 1000,
    }


def tunnel(host: Host) -> dict[str, float]:
    """A new tunnel's status must name the link that its route takes, after each change."""
    far_end, other = f"{FAR_ENDS}.254", f"via {UPLINKS['uplink1']}"
    changes = (
        (f"route add {FAR_ENDS}.0/24 {other}", "uplink1"),
        (f"route add {far_end} via {UPLINKS['uplink0']}", "uplink0"),
        (f"route del {far_end}", "uplink1"),
        # The kernel drops the link's IPv4 routes without a word.
        ("link set uplink1 down", "uplink0"),
    )

    def seconds_to_show(link: str) -> float:
        ask = "--if-exists get Interface watched status:tunnel_egress_iface"
        return _seconds_until(lambda: host.vsctl(ask).strip('"') == link, _TUNNEL_PATIENCE_S)

    host.vsctl(
        f"add-port br0 watched -- set Interface watched type=gre options:remote_ip={far_end}"
    )
    waits = [seconds_to_show("uplink0")]
    host.settle()
    for command, link in changes:
        ip_batch(host.guest, command)
        waits.append(seconds_to_show(link))
    return {
        "stale_tunnels": sum(wait >= _TUNNEL_PATIENCE_S for wait in waits),
        "tunnel_follows_ms": median(waits[1:]) * 1000,
    }
