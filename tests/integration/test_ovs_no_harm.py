"""Sequences of events that stock Open vSwitch gets right, and so the patched one must too.

Each runs on both builds: on stock it shows that the expectation is fair. The tests of one build
share a boot, and each starts with two empty bridges.
"""

import json

import pytest

from integration.ovs_host import BUILDS, boot, nightly
from waiting import until as eventually


@pytest.fixture(scope="module", params=BUILDS)
def booted(request, rig, tmp_path_factory):
    with boot(rig, request.param, tmp_path_factory.mktemp("no-harm")) as host:
        yield host


@pytest.fixture
def host(booted):
    kept = set(booted.links()) | {"ovs-system", "br0", "br1"}
    booted.run("ovs-vsctl --may-exist add-br br0 -- --may-exist add-br br1")
    yield booted
    ports = booted.run("ovs-vsctl list-ports br0 -- list-ports br1").split()
    booted.run(
        " -- ".join(["ovs-vsctl clear Bridge br0 netflow", *map("del-port {}".format, ports)])
    )
    # Linux 5.10 hangs if a VLAN is deleted in one group with its parent.
    booted.run("ip link delete vlan", check=False)
    made = (f"link set {name} group 1" for name in booted.links().keys() - kept)
    booted.ip(*made, "link add last group 1 type dummy", "link delete group 1")
    booted.run("ip -all netns delete")


class TestRetries:
    """Stock tries everything again at any link event, whichever link it is for."""

    def test_an_mtu_is_set_once_the_parent_allows_it(self, host):
        host.ip("link add trunk type dummy", "link add link trunk name vlan type vlan id 7")
        host.run("ovs-vsctl add-port br0 vlan -- set Interface vlan mtu_request=4000")
        host.settle()
        assert host.links()["vlan"]["mtu"] == 1500
        host.ip("link set trunk mtu 4000")
        eventually(lambda: host.links()["vlan"]["mtu"] == 4000)

    @nightly
    def test_the_last_of_many_events_is_not_forgotten(self, host):
        host.ip("link add trunk type dummy", "link add link trunk name vlan type vlan id 7")
        host.run("ovs-vsctl add-port br0 vlan -- set Interface vlan mtu_request=4000")
        for _ in range(5):
            host.flood(200)
        host.ip("link set trunk mtu 4000")
        eventually(lambda: host.links()["vlan"]["mtu"] == 4000)

    @nightly
    def test_a_collector_is_reached_once_it_has_a_route(self, host):
        host.run(
            "ovs-vsctl --id=@n create NetFlow 'targets=\"192.0.2.9:2055\"'"
            " -- set Bridge br0 netflow=@n"
        )
        host.settle()
        assert "192.0.2.9:2055" not in host.run("ss -un")
        host.ip("link add far type dummy", "address add 192.0.2.1/24 dev far", "link set far up")
        eventually(lambda: "192.0.2.9:2055" in host.run("ss -un"))

    @nightly
    def test_a_port_number_lost_to_a_slow_database_is_written_again(self, host):
        host.add_tap("tap")
        with host.stopped("ovsdb-server"):
            host.ip("link delete tap")
            host.settle()
            host.ip("tuntap add tap mode tap")
            host.settle()
        host.settle()
        host.unrelated_event()
        eventually(lambda: int(host.column("tap", "ofport")) > 0)

    @nightly
    def test_a_device_is_added_once_its_other_master_lets_go(self, host):
        host.ip("link add other type bridge", "link add held master other type dummy")
        host.run("ovs-vsctl add-port br0 held", check=False)
        assert host.column("held", "ofport") == "-1"
        host.ip("link set held nomaster")
        eventually(lambda: int(host.column("held", "ofport")) > 0)

    def test_status_that_another_client_overwrote_is_put_right(self, host):
        host.add_tap("tap")
        host.settle()
        host.run("ovs-vsctl --no-wait set Interface tap mtu=68")
        host.settle()
        host.unrelated_event()
        eventually(lambda: host.column("tap", "mtu") == "1500")

    @nightly
    def test_status_is_put_right_after_a_row_of_new_ports(self, host):
        host.add_tap("tap")
        host.add_row("first")
        host.run("ovs-vsctl --no-wait set Interface tap mtu=68")
        host.add_row("second", 3)
        eventually(lambda: host.column("tap", "mtu") == "1500")

    @nightly
    def test_a_protocol_shows_its_status_within_a_row_of_new_ports(self, host):
        host.add_tap("tap")
        for number, enable in enumerate(("true", "false")):
            host.add_row(f"row{number}-")
            host.ip(f"link add with{number} type dummy")
            host.run(
                f"ovs-vsctl add-port br0 with{number} -- set Interface tap bfd:enable={enable}"
            )
            shown = enable == "true"
            eventually(lambda shown=shown: ("state" in host.column("tap", "bfd_status")) == shown)

    @nightly
    def test_a_route_that_went_without_notice_is_dropped(self, host):
        host.ip(
            "link add far up type dummy",
            "address add 192.0.2.1/24 dev far",
            "nexthop add id 5 via 192.0.2.2 dev far",
            "route add 198.51.100.0/24 nhid 5",
        )
        eventually(lambda: "198.51.100.0" in host.run("ovs-appctl ovs/route/show"))
        host.settle()
        host.ip("nexthop delete id 5")
        host.unrelated_event()
        eventually(lambda: "198.51.100.0" not in host.run("ovs-appctl ovs/route/show"))


class TestMemory:
    @pytest.mark.parametrize("events", [0, pytest.param(1000, marks=nightly)])
    def test_an_internal_port_returns_after_its_namespace_died(self, host, events):
        """Otherwise the next port gets its datapath number, and is deleted in its place."""
        host.move_internal_port_away("inner")
        host.settle()
        for _ in range(5):
            host.flood(events // 5 + 1)
        host.ip("netns delete away")
        # A reconfiguration for the last events may have restored the port before it is seen gone.
        eventually(lambda: "inner" not in host.run("ovs-dpctl show") or "inner" in host.links())
        host.ip("link add next type dummy")
        host.run("ovs-vsctl add-port br1 next")
        eventually(lambda: "inner" in host.links())
        numbers = host.datapath_numbers()
        assert numbers["inner"] != numbers["next"]
        host.run("ovs-vsctl del-port inner")
        assert host.links()["next"]["master"] == "ovs-system"

    @nightly
    def test_an_mtu_that_changed_without_an_event_is_found(self, host):
        """A tunnel that is down takes the MTU of a new lower device in silence."""
        tunnel = "type gretap local 192.0.2.1 remote 192.0.2.2 dev"
        host.ip(
            "link add wide type dummy",
            "link add narrow mtu 1300 type dummy",
            f"link add tunnel {tunnel} wide",
        )
        host.run("ovs-vsctl add-port br0 tunnel")
        host.settle()
        host.ip(f"link set tunnel {tunnel} narrow")
        host.settle()
        mtu = host.links()["tunnel"]["mtu"]
        assert mtu < 1300
        host.unrelated_event()
        eventually(lambda: host.column("tunnel", "mtu") == str(mtu))

    @nightly
    def test_a_port_that_another_tool_took_out_is_put_back(self, host):
        host.add_tap("tap")
        host.settle()
        host.run("ovs-dpctl del-if ovs-system tap")
        eventually(lambda: host.links()["tap"].get("master") == "ovs-system")

    @nightly
    def test_a_renamed_port_is_reported_missing(self, host):
        host.ip("link add old type dummy")
        host.run("ovs-vsctl add-port br0 old")
        host.settle()
        host.ip("link set old name new")
        eventually(lambda: host.column("old", "ofport") == "-1")
        host.ip("link set new name old")
        eventually(lambda: int(host.column("old", "ofport")) > 0)

    @nightly
    def test_a_port_in_another_namespace_is_followed(self, host):
        host.move_internal_port_away("inner")
        for state in ("up", "down"):
            host.settle()
            host.run(f"ip -n away link set inner {state}")
            eventually(lambda state=state: host.column("inner", "admin_state") == state)

    @nightly
    def test_changes_lost_to_an_overflow_are_found(self, host):
        host.add_tap("tap")
        host.run("ovs-vsctl add-port br0 inner -- set Interface inner type=internal")
        host.settle()
        with host.stopped("ovs-vswitchd"):
            host.overflow()
            host.ip("link set tap down", "link set inner up")
        eventually(lambda: host.column("tap", "admin_state") == "down")
        eventually(lambda: host.column("inner", "admin_state") == "up")

    @nightly
    def test_the_default_qos_rate_follows_the_speed(self, host):
        """To OpenFlow, both speeds are just "other"."""
        host.add_tap("tap")
        host.run("ovs-vsctl --id=@q create QoS type=linux-htb -- set Port tap qos=@q")
        if host.recipe.base == "ovs-3.1":
            pytest.skip("3.1 knows only OpenFlow's speeds")
        for gbit in (25, 50):
            host.run(f"ethtool -s tap speed {gbit}000 duplex full autoneg off")
            host.ip(f"link set tap alias {gbit}")
            eventually(lambda gbit=gbit: f"ceil {gbit}Gbit" in host.run("tc class show dev tap"))


class TestOtherTools:
    """Setting up policing removes the ingress qdisc. That must not happen later than on stock."""

    def keeps_its_qdisc(self, host, port):
        host.settle()
        host.run("ovs-vsctl set Bridge br0 other_config:unused=1")
        host.run("ovs-vsctl remove Bridge br0 other_config unused")
        return "ingress" in host.run(f"tc qdisc show dev {port}")

    def test_a_new_port_keeps_a_qdisc(self, host):
        host.add_tap("tap")
        host.settle()
        host.run("tc qdisc add dev tap ingress")
        assert self.keeps_its_qdisc(host, "tap")

    @nightly
    def test_a_qdisc_added_right_after_the_port_survives_a_busy_host(self, host):
        for _ in range(5):
            host.flood(200)
        host.add_tap("tap")
        # Each answer takes a turn of the main loop.
        for _ in range(3):
            host.run("ovs-appctl version")
        host.run("tc qdisc add dev tap ingress")
        assert self.keeps_its_qdisc(host, "tap")

    @nightly
    def test_a_port_keeps_a_qdisc_added_after_a_trivial_change(self, host):
        host.add_tap("tap")
        host.settle()
        host.ip("link set tap alias described")
        host.settle()
        host.run("tc qdisc add dev tap ingress")
        assert self.keeps_its_qdisc(host, "tap")

    @nightly
    def test_an_internal_port_keeps_a_qdisc_through_an_overflow(self, host):
        host.run("ovs-vsctl add-port br0 inner -- set Interface inner type=internal")
        host.settle()
        host.run("tc qdisc add dev inner ingress")
        with host.stopped("ovs-vswitchd"):
            host.overflow()
        assert self.keeps_its_qdisc(host, "inner")


class TestRootQdisc:
    """A new port loses a root qdisc of any kind, unless its QoS says to leave that alone."""

    def root(self, host):
        (qdisc,) = json.loads(host.run("tc -json qdisc show dev tap root") or "[]") or [{}]
        return qdisc.get("handle", "0:")

    @nightly
    @pytest.mark.parametrize("kind", ["htb", "netem", "pfifo", "noqueue"])
    @pytest.mark.parametrize("state", ["up", "down"])
    def test_it_goes_from_a_port_without_qos(self, host, kind, state):
        host.ip("tuntap add tap mode tap", f"link set tap {state}")
        host.run(f"tc qdisc add dev tap root handle 7: {kind}")
        host.run("ovs-vsctl add-port br0 tap")
        eventually(lambda: self.root(host) == "0:")
        assert "QoS not configured" in host.run("ovs-appctl qos/show tap")

    def test_one_that_is_added_later_stays(self, host):
        host.add_tap("tap")
        host.settle()
        host.run("tc qdisc add dev tap root handle 7: htb")
        host.ip("link set tap alias described")
        host.settle()
        assert self.root(host) == "7:"

    @nightly
    def test_it_stays_on_a_port_with_noop_qos(self, host):
        host.ip("tuntap add tap mode tap", "link set tap up")
        host.run("tc qdisc add dev tap root handle 7: htb")
        host.run("ovs-vsctl --id=@q create QoS type=linux-noop -- add-port br0 tap qos=@q")
        host.settle()
        assert self.root(host) == "7:"


@nightly
def test_the_routes_follow_an_address_of_the_loopback(host):
    def shown():
        return "203.0.113.7/32 dev lo SRC 203.0.113.7" in host.run("ovs-appctl ovs/route/show")

    host.ip("address add 203.0.113.7/32 dev lo")
    eventually(shown)
    host.ip("address delete 203.0.113.7/32 dev lo")
    eventually(lambda: not shown())


@nightly
def test_a_small_switch_does_not_dump_the_links_of_a_large_host(host):
    if not host.recipe.fixes:
        pytest.skip("stock never dumps")

    def dumps_for_three_requests():
        before = host.counter("rtnl_stats_link_dump")
        host.run(*["ovs-ofctl dump-ports br0"] * 3)
        return host.counter("rtnl_stats_link_dump") - before

    host.add_tap("tap0")
    assert dumps_for_three_requests() == 0
    for number in range(1, 6):
        host.add_tap(f"tap{number}")
    assert dumps_for_three_requests() >= 3
    host.ip(*(f"link add other{number} type dummy" for number in range(80)))
    # This finds out that the host has grown.
    host.run("ovs-ofctl dump-ports br0")
    assert dumps_for_three_requests() == 0


@nightly
def test_a_port_is_followed_after_our_namespace_got_an_id(host):
    """The id cannot be taken back, so this comes last. Stock 4.0 has made one already."""
    host.add_tap("tap")
    host.run("ip netns attach own 1")
    host.run("ip netns set own 77", check=False)
    host.settle()
    host.ip("link set tap down", "link set tap mtu 1400")
    eventually(lambda: host.column("tap", "admin_state") == "down")
    eventually(lambda: host.column("tap", "mtu") == "1400")

    # Stock 3.1 and 3.5 now miss a port's move.
    if host.recipe.fixes:
        host.move_internal_port_away("inner")
        host.settle()
        host.run("ip -n away link set inner up mtu 1300")
        eventually(lambda: host.column("inner", "admin_state") == "up")
        eventually(lambda: host.column("inner", "mtu") == "1300")


@nightly
def test_a_route_with_several_next_hops_makes_the_kernel_load_no_module(host):
    """Before 3.5 such a route has a device with an empty name, and asking for it runs modprobe."""
    helper = "/proc/sys/kernel/modprobe"
    usual = host.guest.read(helper)
    host.guest.put("/run/asked", "")
    host.guest.put("/run/note", '#!/bin/sh\necho "$3" >>/run/asked\n')
    host.run("chmod +x /run/note")
    host.ip("link add uplink up type dummy", "address add 10.7.0.1/24 dev uplink")
    host.guest.put(helper, "/run/note")
    try:
        host.ip("route add 10.8.0.0/24 nexthop via 10.7.0.2 nexthop via 10.7.0.3")
        host.ip("route add 10.9.0.0/24 via 10.7.0.2")
        eventually(lambda: "10.9.0.0" in host.run("ovs-appctl ovs/route/show"))
        host.run("ip route show dev absent", check=False)
    finally:
        host.guest.put(helper, usual)
    asked = host.guest.read("/run/asked").split()
    assert ("netdev-absent" in asked, "netdev-" in asked) == (True, False)
