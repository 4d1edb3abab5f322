"""What stock Open vSwitch gets right among many routes or ports, and after a long quiet.

Each test runs on both builds, with a daemon of its own. Most do not list the daemon's routes,
because that makes the patched one load them afresh.
"""

import time

import pytest

from integration.ovs_host import BUILDS, boot, nightly
from virtfix.builds import ovs as ovs_build
from virtfix.workloads.ovs import guest as ovs_guest
from waiting import until as eventually

ROUTES = 200
FAR_END = "10.2.200.7"
NEAR_ROUTE = "10.2.200.0/25"
#: Longer than revalidators go on with their rounds before they rest.
AWAKE_S = 5


@pytest.fixture(scope="module", params=BUILDS)
def booted(request, rig, tmp_path_factory):
    with boot(rig, request.param, tmp_path_factory.mktemp("large")) as host:
        yield host


@pytest.fixture
def host(booted, rig):
    kept = set(booted.links())
    booted.run("ovs-vsctl add-br br0")
    yield booted
    booted.run(
        "ovs-vsctl del-br br0 -- --if-exists del-br br1 -- clear Open_vSwitch . other_config"
    )
    ovs_guest.stop(booted.guest)
    booted.run("ip link delete vlan", "ip nexthop flush", "ip route flush all", check=False)
    made = (f"link set {name} group 1" for name in booted.links().keys() - kept)
    booted.ip(*made, "link add last group 1 type dummy", "link delete group 1")
    ovs_guest.start(booted.guest, ovs_build.build(rig, booted.recipe))


def add_tunnel(name, far_end):
    return f"add-port br0 {name} -- set Interface {name} type=gre options:remote_ip={far_end}"


def egress(host, tunnel="tunnel"):
    ask = f"ovs-vsctl --if-exists get Interface {tunnel} status:tunnel_egress_iface"
    return host.run(ask).strip().strip('"')


class TestManyRoutes:
    @pytest.fixture(autouse=True)
    def routes(self, host):
        for way in (1, 2):
            host.ip(
                f"link add way{way} up type veth peer name far{way}",
                f"link set far{way} up",
                f"address add 10.1.{way}.1/24 dev way{way}",
            )
        host.ip(*(f"route add 10.2.{n}.0/24 via 10.1.1.2" for n in range(1, ROUTES + 1)))
        host.settle()
        host.run(f"ovs-vsctl {add_tunnel('tunnel', FAR_END)}")
        eventually(lambda: egress(host) == "way1")
        if host.recipe.fixes:
            host.unrelated_event()
            eventually(lambda: host.counter("route_table_on_demand"))

    def divert(self, host, route="via 10.1.2.2"):
        host.ip(f"route add {NEAR_ROUTE} {route}")
        eventually(lambda: egress(host) == "way2")
        host.settle()

    @pytest.mark.parametrize(
        "change",
        [
            "address flush dev way2",
            pytest.param(f"route delete {NEAR_ROUTE}", marks=nightly),
            pytest.param("link set way2 down", marks=nightly),
            pytest.param("link delete way2", marks=nightly),
        ],
    )
    def test_a_tunnel_follows_its_route(self, host, change):
        self.divert(host)
        host.ip(change)
        eventually(lambda: egress(host) == "way1")

    def test_an_unrelated_route_repairs_what_went_without_notice(self, host):
        host.ip("nexthop add id 5 via 10.1.2.2 dev way2")
        self.divert(host, "nhid 5")
        host.ip("nexthop delete id 5", "route add 10.9.9.0/24 via 10.1.1.2")
        eventually(lambda: egress(host) == "way1")

    @nightly
    def test_a_route_that_became_a_blackhole_is_dropped(self, host):
        self.divert(host)
        host.ip(f"route replace blackhole {NEAR_ROUTE}", "route add 10.9.9.0/24 via 10.1.1.2")
        eventually(lambda: egress(host) == "way1")

    @nightly
    def test_a_group_of_nexthops_loses_a_member(self, host):
        host.ip(
            *(f"nexthop add id {way} via 10.1.{way}.2 dev way{way}" for way in (1, 2)),
            "nexthop add id 3 group 1/2",
            "route replace 10.2.200.0/24 nhid 3",
        )
        host.settle()
        host.ip("link set far1 down")
        eventually(lambda: host.unrelated_event() or egress(host) == "way2")

    @nightly
    def test_routes_of_another_table_cause_no_reload(self, host):
        if host.recipe.base == "ovs-3.1":
            pytest.skip("It reads all tables.")
        host.settle()
        before = host.counter("route_table_dump")
        host.ip("route add 10.9.9.0/24 via 10.1.1.2 table 100", "route add blackhole 10.9.8.0/24")
        host.settle()
        assert host.counter("route_table_dump") == before

    def test_new_tunnels_have_their_status_at_once(self, host):
        ends = {f"new{n}": f"10.2.{190 + n}.7" for n in range(8)}
        host.run("ovs-vsctl " + " -- ".join(add_tunnel(*each) for each in ends.items()))
        assert [egress(host, name) for name in ends] == ["way1"] * len(ends)

    def test_any_route_can_be_looked_up_and_listed(self, host):
        assert "dev way1" in host.run("ovs-appctl ovs/route/lookup 10.2.199.1")
        assert host.run("ovs-appctl ovs/route/show").count(" 10.2.") == ROUTES
        host.ip("route delete 10.2.198.0/24")
        eventually(lambda: host.run("ovs-appctl ovs/route/show").count(" 10.2.") == ROUTES - 1)

    @nightly
    def test_a_later_userspace_datapath_listens_on_every_address(self, host):
        host.run(
            "ovs-vsctl add-br br1 -- set Bridge br1 datapath_type=netdev -- add-port br1 native"
            " -- set Interface native type=geneve options:remote_ip=flow"
        )
        eventually(lambda: "dst=10.1.2.1" in host.run("ovs-appctl tnl/ports/show -v"))


class TestManyPorts:
    @pytest.fixture(autouse=True)
    def ports(self, host):
        names = [f"port{number}" for number in range(120)]
        host.ip(*(f"link add {name} up type dummy" for name in names))
        host.run("ovs-vsctl " + " -- ".join(f"add-port br0 {name}" for name in names))
        host.settle()

    @nightly
    def test_overwritten_columns_are_put_right(self, host):
        wrong = ("mtu=7", "link_speed=7", "status:driver_name=x", "mac_in_use=x", "link_resets=77")
        columns = [setting.partition("=")[0] for setting in wrong]

        def seen():
            return [host.column(f"port{n}", column) for n, column in enumerate(columns)]

        right = seen()
        writes = (f"set Interface port{n} {setting}" for n, setting in enumerate(wrong))
        host.run("ovs-vsctl --no-wait " + " -- ".join(writes))
        assert seen() != right
        host.unrelated_event()
        eventually(lambda: seen() == right)

    @nightly
    def test_an_mtu_is_set_once_the_parent_allows_it(self, host):
        host.ip("link add trunk type dummy", "link add link trunk name vlan type vlan id 7")
        host.run("ovs-vsctl add-port br0 vlan -- set Interface vlan mtu_request=4000")
        host.settle()
        host.ip("link set trunk mtu 4000")
        eventually(lambda: host.links()["vlan"]["mtu"] == 4000)


@nightly
def test_a_bond_that_shrinks_to_one_link_no_longer_asks_miimon(host):
    host.ip(*(f"link add member{n} up type dummy" for n in range(2)))
    host.run("ovs-vsctl add-bond br0 bond member0 member1 other_config:bond-detect-mode=miimon")
    eventually(lambda: host.column("member0", "link_state") == "down")
    host.settle()
    host.run("ovs-vsctl del-bond-iface bond member1")
    eventually(lambda: host.column("member0", "link_state") == "up")


def rests(host):
    return host.counter("revalidator_rest")


class TestQuiet:
    @pytest.fixture(autouse=True)
    def resting(self, host):
        if host.recipe.fixes:
            time.sleep(AWAKE_S)
            eventually(lambda: rests(host))

    def test_a_flow_of_another_tool_is_removed(self, host):
        host.run("ovs-dpctl add-flow 'in_port(77),eth(),eth_type(0x1234)' 1")
        eventually(lambda: "flows: 0" in host.run("ovs-dpctl show"))

    def test_settings_and_waits_reach_the_revalidators(self, host):
        host.run("ovs-vsctl set Open_vSwitch . other_config:flow-limit=1234")
        eventually(lambda: "limit 1234" in host.run("ovs-appctl upcall/show"))
        time.sleep(AWAKE_S)
        host.run("ovs-appctl revalidator/wait", "ovs-appctl revalidator/purge")

    @nightly
    def test_overwritten_counters_are_put_right(self, host):
        host.run("ovs-vsctl --no-wait set Interface br0 statistics:rx_packets=77")
        eventually(lambda: host.column("br0", "statistics:rx_packets") == "0")

    @nightly
    @pytest.mark.parametrize(
        "command",
        [
            "ovs-ofctl add-flow br0 udp,hard_timeout=3000,actions=drop",
            "ovs-appctl fdb/add br0 br0 0 02:00:00:00:00:99",
            "ovs-vsctl set Bridge br0 rstp_enable=true",
            "ovs-vsctl set Open_vSwitch . other_config:upcall-dispatch-mode=per-vport",
            "ovs-vsctl --id=@c create Controller target=tcp\\\\:127.0.0.1 type=service"
            " connection_mode=out-of-band -- set Bridge br0 controller=@c",
        ],
        ids=["timeout", "static-mac", "rstp", "per-vport", "service-controller"],
    )
    def test_rounds_go_on_while_something_has_no_clock_of_its_own(self, host, command):
        if not host.recipe.fixes:
            pytest.skip("Stock never rests.")
        host.run(command)
        before = rests(host)
        host.run("ovs-appctl revalidator/wait")
        time.sleep(AWAKE_S)
        assert rests(host) == before
