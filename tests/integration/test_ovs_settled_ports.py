"""What stock Open vSwitch gets right for a port that has been left alone for a while.

The patched daemon passes over such a port when it reconfigures. Each test runs on both builds,
and starts with the taps `vma` and `vmb` in that state.
"""

import time
from itertools import permutations

import pytest

from integration.ovs_host import BUILDS, boot, nightly
from waiting import until as eventually

PORTS = ("vma", "vmb")
BRIDGES = ("br0", "br1")
BROADCAST = "ff:ff:ff:ff:ff:ff"
GENERIC_NETLINK = "16"


@pytest.fixture(scope="module", params=BUILDS)
def booted(request, rig, tmp_path_factory):
    with boot(rig, request.param, tmp_path_factory.mktemp("settled")) as host:
        yield host


def reconfigure(host):
    """The daemon does not see this column, but ovs-vsctl has it confirm every change."""
    host.run(f"ovs-vsctl set Open_vSwitch . external_ids:unused={time.monotonic_ns()}")


def leave_alone(host):
    """Until a patched daemon configures only the bridges' own ports."""

    def passes_over():
        counters = ("bridge_reconfigure", "bridge_port_configure")
        before = list(map(host.counter, counters))
        reconfigure(host)
        passes, ports = (host.counter(n) - old for n, old in zip(counters, before, strict=True))
        assert passes
        return ports == passes * len(BRIDGES)

    if host.recipe.fixes:
        eventually(passes_over)
    for _ in range(2):
        reconfigure(host)


@pytest.fixture
def host(booted):
    kept = set(booted.links())
    booted.run("ovs-vsctl " + " -- ".join(f"add-br {name}" for name in BRIDGES))
    for name in PORTS:
        booted.add_tap(name)
    leave_alone(booted)
    yield booted
    booted.run("ovs-vsctl " + " -- ".join(f"--if-exists del-br {name}" for name in BRIDGES))
    made = (f"link set {name} group 1" for name in booted.links().keys() - kept - {"ovs-system"})
    booted.ip(*made, "link add last group 1 type dummy", "link delete group 1")


def row(host, table, name):
    return host.run(f"ovs-vsctl get {table} {name} _uuid").strip()


def members(host, bridge):
    listing = host.run(f"ovs-ofctl dump-ports-desc {bridge}")
    return {name for name in (*PORTS, "vmc") if f"({name})" in listing}


def floods_to(host, port):
    trace = host.run(f"ovs-appctl ofproto/trace br0 in_port=vma,dl_dst={BROADCAST}")
    actions = trace.rpartition("Datapath actions:")[2].strip().split(",")
    return host.datapath_numbers()[port] in actions


@pytest.fixture
def carriers(host):
    """A tap that nobody holds open has no carrier, so these two take their place."""
    host.run("ovs-vsctl del-port vma -- del-port vmb")
    for name in PORTS:
        host.ip(f"link delete {name}", f"link add {name} up type dummy")
        host.run(f"ovs-vsctl add-port br0 {name}")
    leave_alone(host)


@pytest.mark.usefixtures("carriers")
class TestForwarding:
    def test_a_tag_takes_effect(self, host):
        assert floods_to(host, "vmb")
        host.run("ovs-vsctl set Port vmb tag=5")
        assert not floods_to(host, "vmb")

    @nightly
    def test_a_column_that_causes_no_reconfiguration_counts_in_the_next(self, host):
        host.run("ovs-vsctl --no-wait set Port vmb trunks=5")
        host.unrelated_event()
        eventually(lambda: not floods_to(host, "vmb"))

    @nightly
    def test_ports_that_come_and_go_leave_the_others_forwarding(self, host):
        host.ip(*(f"link add {name} up type dummy" for name in ("vmc", "vmd")))
        host.run("ovs-vsctl add-port br0 vmc -- add-port br0 vmd")
        assert floods_to(host, "vmc")
        gone = host.datapath_numbers()["vmc"]
        host.run("ovs-vsctl del-port vmc -- del-port vmd")
        assert floods_to(host, "vmb")
        assert gone not in host.datapath_numbers().values()

    @nightly
    def test_a_new_port_is_live_for_a_failover_group(self, host):
        host.ip("link add vmc up type dummy")
        host.run("ovs-vsctl add-port br0 vmc")
        buckets = ",".join(f"bucket=watch_port:{name},output:{name}" for name in ("vmc", "vmb"))
        host.run(
            f"ovs-ofctl -O OpenFlow13 add-group br0 group_id=1,type=ff,{buckets}",
            "ovs-ofctl -O OpenFlow13 add-flow br0 in_port=vma,actions=group:1",
        )
        eventually(lambda: floods_to(host, "vmc"))
        host.ip("link set vmc down")
        eventually(lambda: floods_to(host, "vmb"))

    @nightly
    def test_spanning_tree_decides_about_a_port_that_takes_no_part(self, host):
        """4.0 keeps floods from it, and earlier releases do not."""
        host.run(
            "ovs-vsctl set Bridge br0 rstp_enable=true -- set Port vma"
            " other_config:rstp-port-admin-edge=true -- set Port vmb other_config:rstp-enable=false"
        )
        eventually(lambda: "Forwarding" in host.run("ovs-vsctl get Port vma rstp_status"))
        reconfigure(host)
        host.run("ovs-ofctl add-flow br0 udp,actions=drop")
        assert floods_to(host, "vmb") == (host.recipe.base != "ovs-4.0")

    def test_spanning_tree_shows_its_status_and_clears_it(self, host):
        for enable in (True, False):
            host.run(f"ovs-vsctl set Bridge br0 rstp_enable={str(enable).lower()}")
            shown = "ovs-vsctl get Port vmb rstp_status"
            eventually(lambda enable=enable, shown=shown: ("role" in host.run(shown)) == enable)


@nightly
def test_a_patch_port_that_changed_its_peer_can_be_deleted(host):
    def patch(bridge, name, peer):
        return f"add-port {bridge} {name} -- set Interface {name} type=patch options:peer={peer}"

    for first, second, third in permutations(("near", "far", "spare")):
        ends = (("br0", first, second), ("br1", second, first), ("br0", third, second))
        host.run(
            "ovs-vsctl " + " -- ".join(patch(*end) for end in ends),
            f"ovs-vsctl set Interface {second} options:peer={third}",
            f"ovs-vsctl del-port {second}",
        )
        trace = host.run(f"ovs-appctl ofproto/trace br0 in_port=LOCAL,dl_dst={BROADCAST}")
        assert 'bridge("br1")' not in trace
        host.run(f"ovs-vsctl del-port {first} -- del-port {third}")


@nightly
def test_a_datapath_feature_stays_off_when_another_datapath_changes(host):
    host.run(
        "ovs-vsctl set Bridge br1 datapath_type=netdev",
        "ovs-ofctl add-flow br0 in_port=LOCAL,ip,actions=mod_nw_src:192.0.2.1,output:vma",
    )

    def actions():
        return host.run("ovs-appctl ofproto/trace br0 in_port=LOCAL,udp").splitlines()[-1]

    masked = actions()
    host.run("ovs-appctl dpif/set-dp-features br0 masked_set_action false")
    unmasked = actions()
    assert unmasked != masked
    for number in range(3):
        host.run(f"ovs-ofctl add-flow br1 tcp,tp_dst={number},actions=drop")
        assert actions() == unmasked


def sockets(host):
    rows = (line.split() for line in host.guest.read("/proc/net/netlink").splitlines())
    return sum(row[1] == GENERIC_NETLINK for row in rows)


@nightly
def test_the_socket_of_an_internal_port_that_died_unseen_is_closed(host):
    host.run("ovs-vsctl del-port vmb")
    before = sockets(host)
    host.run("ovs-vsctl add-port br0 spare -- set Interface spare type=internal")
    host.move_internal_port_away("inner")
    host.settle()
    with host.stopped("ovs-vswitchd"):
        host.ip("netns delete away")
        eventually(lambda: "inner" not in host.run("ovs-dpctl show"))
        host.run("ovs-vsctl --no-wait del-port inner")
    host.settle()
    host.run("ovs-vsctl del-port spare")
    eventually(lambda: sockets(host) <= before)


@nightly
@pytest.mark.parametrize(("dead", "kind"), [("other", "internal"), ("br2", "system")])
def test_such_a_socket_is_closed_when_its_bridge_is_deleted(host, dead, kind):
    host.run("ovs-vsctl del-port vmb")
    before = sockets(host)
    if kind == "system":
        host.ip("link add other type dummy")
    host.run(f"ovs-vsctl add-br br2 -- add-port br2 other -- set Interface other type={kind}")
    host.ip("netns add away", f"link set {dead} netns away")
    host.settle()
    with host.stopped("ovs-vswitchd"):
        host.ip("netns delete away")
        eventually(lambda: dead not in host.run("ovs-dpctl show"))
        host.run("ovs-vsctl --no-wait del-br br2")
    eventually(lambda: sockets(host) <= before)


class TestRows:
    def test_a_port_gives_up_its_number_to_one_that_asks_for_it(self, host):
        number = host.column("vma", "ofport")
        host.run(f"ovs-vsctl set Interface vmb ofport_request={number}")
        assert host.column("vmb", "ofport") == number
        assert host.column("vma", "ofport") not in (number, "-1")
        assert members(host, "br0") == {"vma", "vmb"}

    def test_an_unchanged_row_moves_to_another_bridge(self, host):
        port = row(host, "Port", "vma")
        host.run(f"ovs-vsctl remove Bridge br0 ports {port} -- add Bridge br1 ports {port}")
        assert [members(host, bridge) for bridge in BRIDGES] == [{"vmb"}, {"vma"}]

    @nightly
    def test_an_unchanged_row_moves_to_a_bridge_that_is_ignored(self, host):
        create = "--id=@b create Bridge name=no/name -- add Open_vSwitch . bridges @b"
        ignored = host.run(f"ovs-vsctl {create}", check=False).strip()
        leave_alone(host)
        port = row(host, "Port", "vma")
        host.run(f"ovs-vsctl remove Bridge br0 ports {port} -- add Bridge {ignored} ports {port}")
        left = members(host, "br0")
        host.run(f"ovs-vsctl remove Open_vSwitch . bridges {ignored}")
        assert left == {"vmb"}

    @nightly
    def test_two_ports_become_a_bond(self, host):
        interface = row(host, "Interface", "vmb")
        host.run(
            f"ovs-vsctl add Port vma interfaces {interface}"
            f" -- remove Bridge br0 ports {row(host, 'Port', 'vmb')}"
        )
        listing = host.run("ovs-appctl bond/show vma")
        assert all(f" {name}: " in listing for name in PORTS)

    @nightly
    def test_a_replaced_row_is_filled_in(self, host):
        host.run("ovs-vsctl del-port vma -- add-port br0 vma")
        assert int(host.column("vma", "ofport")) > 0
        eventually(lambda: host.column("vma", "mtu") == "1500")

    @pytest.mark.parametrize(
        "wrong",
        [
            "ofport=77",
            *(
                pytest.param(each, marks=nightly)
                for each in ("error=x", "mtu=68", "lacp_current=true", "cfm_flap_count=3")
            ),
        ],
    )
    def test_an_overwritten_column_is_put_right(self, host, wrong):
        column = wrong.partition("=")[0]
        right = host.column("vma", column)
        host.run(f"ovs-vsctl --no-wait set Interface vma {wrong}")
        host.unrelated_event()
        eventually(lambda: host.column("vma", column) == right)

    @nightly
    def test_a_change_made_while_the_database_was_down_takes_effect(self, host):
        database, run = "/etc/openvswitch/conf.db", "/var/run/openvswitch"
        host.run("ovs-appctl -t ovsdb-server exit")
        change = (
            '["Open_vSwitch", {"op": "update", "table": "Interface",'
            ' "where": [["name", "==", "vma"]], "row": {"mtu_request": 1300}}]'
        )
        eventually(lambda: host.run(f"ovsdb-tool transact {database} '{change}'", check=False))
        host.run(f"ovsdb-server {database} --remote=punix:{run}/db.sock --detach --pidfile")
        eventually(lambda: host.links()["vma"]["mtu"] == 1300)


class TestLinks:
    def test_a_requested_mtu_is_restored(self, host):
        host.run("ovs-vsctl set Interface vma mtu_request=1300")
        leave_alone(host)
        host.ip("link set vma mtu 1400")
        eventually(lambda: host.links()["vma"]["mtu"] == 1300)

    @nightly
    def test_policing_is_restored_at_the_next_event(self, host):
        host.run("ovs-vsctl set Interface vma ingress_policing_rate=1000")
        leave_alone(host)
        host.run("tc qdisc delete dev vma ingress")
        host.ip("link set vma alias described")
        eventually(lambda: "ingress" in host.run("tc qdisc show dev vma"))

    @nightly
    def test_the_bridge_takes_a_global_address_and_keeps_it(self, host):
        address = "00:00:5e:00:53:01"
        host.ip(f"link set vmb address {address}")
        eventually(lambda: host.links()["br0"]["address"] == address)
        for _ in range(3):
            reconfigure(host)
        assert host.links()["br0"]["address"] == address

    @nightly
    def test_a_port_that_another_tool_took_out_is_put_back(self, host):
        host.run("ovs-dpctl del-if ovs-system vma")
        eventually(lambda: host.links()["vma"].get("master") == "ovs-system")
        eventually(lambda: members(host, "br0") == {"vma", "vmb"})

    @nightly
    def test_a_link_that_is_replaced_unseen_is_added_again(self, host):
        with host.stopped("ovs-vswitchd"):
            host.overflow()
            host.ip("link delete vma", "link add vma up mtu 1300 type dummy")
        eventually(lambda: host.links()["vma"].get("master") == "ovs-system")
        eventually(lambda: host.column("vma", "mtu") == "1300")

    @nightly
    def test_a_renamed_link_is_reported_missing(self, host):
        if host.recipe.base == "ovs-3.1":
            pytest.skip("It leaves a renamed device in the datapath.")
        host.ip("link set vma down")
        leave_alone(host)
        host.ip("link set vma name vmc")
        eventually(lambda: host.column("vma", "ofport") == "-1")
