"""A small network, and a seeded random sequence of things that happen to it.

The sequence never looks at the guest, so every variant gets the same one. Each episode leaves
all devices in place under their own names, so that any episode can follow any other.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random

BRIDGES = tuple(f"b{number}" for number in range(8))
#: Veths. The peer of p0 is p0peer. The first bridges have two ports each.
PORTS = {f"p{number}": BRIDGES[number % len(BRIDGES)] for number in range(10)}
INTERNAL_PORT = "inner"
LATE_PORT = "late"
#: This port has an mtu_request, which OVS must put back whenever it is changed.
PINNED_PORT, PINNED_MTU = "p9", 1400
NAMESPACE = "away"
TUNNEL, TUNNEL_REMOTE = "tunnel", "192.0.2.9"
#: Each has a route to the tunnel's far end, of its own length. The last is a bridge's own port.
UPLINKS = ("up0", "up1", BRIDGES[-1])


@dataclass(frozen=True)
class Step:
    title: str
    #: Lines for `ip -batch`.
    ip: tuple[str, ...] = ()
    vsctl: tuple[str, ...] = ()
    #: ovs-vswitchd is stopped and its sockets are filled first, so it misses the notifications.
    unseen: bool = False


def veth(name: str) -> tuple[str, ...]:
    peer = f"{name}peer"
    return f"link add {name} up type veth peer name {peer}", f"link set {peer} up"


def setup() -> Step:
    links = (line for name in (*PORTS, *UPLINKS[:-1]) for line in veth(name))
    commands = (
        *(f"add-br {bridge}" for bridge in BRIDGES),
        *(f"add-port {bridge} {port}" for port, bridge in PORTS.items()),
        f"set Interface {PINNED_PORT} mtu_request={PINNED_MTU}",
        f"add-port b2 {INTERNAL_PORT} -- set Interface {INTERNAL_PORT} type=internal",
        f"add-port b3 {TUNNEL} -- set Interface {TUNNEL} type=vxlan",
        f"set Interface {TUNNEL} options:remote_ip={TUNNEL_REMOTE}",
    )
    vsctl = tuple(" -- ".join(commands).split())
    return Step("setup", (f"netns add {NAMESPACE}", *links), vsctl)


def _port(random: Random) -> str:
    return random.choice(list(PORTS))


def _mac(random: Random) -> str:
    # A globally administered address also competes to become the bridge's.
    return bytes([random.choice((0, 2)), *random.randbytes(5)]).hex(":")


def _mtu(random: Random) -> int:
    return random.randrange(1280, 2000)


def _away(command: str) -> str:
    return f"netns exec {NAMESPACE} ip {command}"


def _toggle(title: str, name: str) -> Iterator[Step]:
    for state in ("down", "up"):
        yield Step(f"{title} {state}", (f"link set {name} {state}",))


def _rename(name: str) -> Iterator[Step]:
    yield Step(f"rename {name}", (f"link set {name} down", f"link set {name} name other"))
    yield Step(f"rename {name} back", (f"link set other name {name}", f"link set {name} up"))


def admin_state(random: Random) -> Iterator[Step]:
    name = random.choice((*PORTS, INTERNAL_PORT))
    yield from _toggle(name, name)


def carrier(random: Random) -> Iterator[Step]:
    name = _port(random)
    yield from _toggle(f"carrier of {name}", f"{name}peer")


def mtu(random: Random) -> Iterator[Step]:
    for name in (_port(random), PINNED_PORT):
        yield Step(f"MTU of {name}", (f"link set {name} mtu {_mtu(random)}",))


def mac(random: Random) -> Iterator[Step]:
    name = _port(random)
    yield Step(f"MAC of {name}", (f"link set {name} address {_mac(random)}",))


def rename(random: Random) -> Iterator[Step]:
    yield from _rename(_port(random))


def recreate(random: Random) -> Iterator[Step]:
    name = _port(random)
    yield Step(f"delete {name}", (f"link del {name}",))
    yield Step(f"create {name}", veth(name))
    yield Step(f"delete and create {name} at once", (f"link del {name}", *veth(name)))


def replace_row(random: Random) -> Iterator[Step]:
    """libvirt does this. The port stays, but its status must be written to an empty row."""
    name = random.choice([port for port in PORTS if port != PINNED_PORT])
    yield Step(f"add {name} again", vsctl=("del-port", name, "--", "add-port", PORTS[name], name))


def late_device(random: Random) -> Iterator[Step]:
    yield Step("port without a device", vsctl=("add-port", random.choice(BRIDGES), LATE_PORT))
    yield Step("its device appears", veth(LATE_PORT))
    yield Step("both go", (f"link del {LATE_PORT}",), ("del-port", LATE_PORT))


def move(random: Random) -> Iterator[Step]:
    """The datapath drops a veth that leaves the namespace, but keeps an internal port."""
    for name in (_port(random), INTERNAL_PORT):
        yield Step(f"move {name} away", (f"link set {name} netns {NAMESPACE}",))
        if name == INTERNAL_PORT:
            change = f"link set {name} address {_mac(random)} up"
            yield Step(f"change {name} there", (_away(change),))
        yield Step(f"move {name} back", (_away(f"link set {name} netns 1"), f"link set {name} up"))


def _route_over(uplink: str) -> Step:
    number = UPLINKS.index(uplink)
    commands = (
        *(f"address flush dev {other} scope global" for other in UPLINKS[number + 1 :]),
        f"link set {uplink} up",
        f"address replace 10.{number}.0.1/24 dev {uplink}",
        f"route replace 192.0.2.0/{24 + number} via 10.{number}.0.254",
    )
    return Step(f"route over {uplink}", commands)


def underlay(random: Random) -> Iterator[Step]:
    """The kernel announces the end of an IPv4 route only if it is deleted by name."""
    for uplink in random.sample(UPLINKS, len(UPLINKS)):
        endings = (
            f"link set {uplink} down",
            f"address flush dev {uplink} scope global",
            f"route del 192.0.2.0/{24 + UPLINKS.index(uplink)}",
        )
        yield _route_over(uplink)
        yield Step(ending := random.choice(endings), (ending,))


def underlay_link(random: Random) -> Iterator[Step]:
    uplink = random.choice(UPLINKS[:-1])
    yield _route_over(uplink)
    yield from _toggle(f"carrier of {uplink}", f"{uplink}peer")
    yield from _rename(uplink)


def overflow(random: Random) -> Iterator[Step]:
    changed, renamed, replaced = random.sample(list(PORTS), 3)
    yield _route_over(UPLINKS[0])
    yield Step(f"{INTERNAL_PORT} up", (f"link set {INTERNAL_PORT} up",))
    changes = (
        f"link set {changed} mtu {_mtu(random)} address {_mac(random)}",
        f"link set {changed}peer down",
        f"link set {INTERNAL_PORT} address {_mac(random)} down",
        f"link set {UPLINKS[0]} down",
        f"link set {renamed} down",
        f"link set {renamed} name other",
        f"link del {replaced}",
        *veth(replaced),
    )
    yield Step("changes that are never announced", changes, unseen=True)
    back = (f"link set other name {renamed}", f"link set {renamed} up")
    yield Step("changes after that", (*back, f"link set {changed}peer up"))


EPISODES: tuple[Callable[[Random], Iterator[Step]], ...] = (
    admin_state,
    carrier,
    mtu,
    mac,
    rename,
    recreate,
    replace_row,
    late_device,
    move,
    underlay,
    underlay_link,
    overflow,
)


def sequence(seed: int, rounds: int) -> list[Step]:
    """Every kind of episode once in each round, in random order."""
    random = Random(seed)
    steps = [setup()]
    for _ in range(rounds):
        for episode in random.sample(EPISODES, len(EPISODES)):
            steps += episode(random)
    # Container runtimes do this. From then on the kernel marks local events as if from elsewhere.
    own_id = Step("give our namespace an id", ("netns attach own 1", "netns set own auto"))
    return [*steps, own_id, *carrier(random), *mac(random)]
