"""The upcall patches on a live datapath. The tests of one class share a boot."""

import errno
import re
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest

from virtfix.builds import kernel
from virtfix.builds import ovs as ovs_build
from virtfix.scenarios import _ovs_upcall as shared
from virtfix.scenarios._ovs_upcall import DATAPATH, Switch, Traffic
from virtfix.vm import qemu
from virtfix.vm.guest import Guest
from virtfix.workloads.ovs import guest as ovs_guest
from waiting import until as eventually

CPUS = 4
HANDLERS = 6
DEFAULTS = {"n-handler-threads": HANDLERS, "upcall-dispatch-mode": "auto", "flow-limit": 200_000}
FORWARD = "actions=out"
# All but the first of these find a flow, and reach userspace by its actions.
ONE_FLOW = {"count": 8, "flows": 1, "gap_ms": 20}
BASES = [
    "ovs-3.5",
    pytest.param("ovs-3.1", marks=pytest.mark.nightly),
    pytest.param("ovs-4.0", marks=pytest.mark.nightly),
]


@dataclass
class Host:
    guest: Guest
    base: str
    builds: dict
    running: str = ""
    switch: Switch = None

    def start(self, build, settings=None):
        self.switch = Switch.start(self.guest, self.builds[build], settings)
        self.running = build
        return self.switch


@contextmanager
def booted(rig, linux, base, logs):
    recipes = {
        "patched": replace(shared.PATCHED_OVS, base=base),
        "stock": replace(shared.OVS, base=base),
        "legacy": shared.LEGACY_OVS,
    }
    builds = {name: ovs_build.build(rig, recipe) for name, recipe in recipes.items()}
    machine = shared.machine(rig, kernel.build(rig, linux), CPUS, *builds.values())
    with qemu.boot(rig, machine, logs) as guest:
        yield Host(guest, base, builds)
        assert not re.findall(r".*(?:WARNING:|BUG:|segfault).*", guest.run("dmesg").stdout)
        assert not re.findall(r".*\|(?:ERR|EMER)\|.*", guest.read(ovs_guest.LOG))


@pytest.fixture
def switch(host):
    """The patched daemon, with the usual settings and rules."""
    if host.running != "patched":
        return host.start("patched", DEFAULTS)
    keys = (f"other_config:{key}" for key in DEFAULTS)
    values = host.guest.run("ovs-vsctl", "get", "Open_vSwitch", ".", *keys).stdout
    if values.replace('"', "").split() != [str(value) for value in DEFAULTS.values()]:
        host.switch.configure(DEFAULTS)
    return host.switch


def forwards(switch, tap="tap0", **options):
    """Whether new flows from every CPU get through."""
    traffic = switch.send(tap, count=2 * CPUS, **options)
    return (traffic.delivered, traffic.duplicated) == (2 * CPUS, 0)


def handlers(switch):
    return len(switch.send(watch=switch.pid).handlers)


def descriptors(switch):
    return len(switch.guest.run("ls", f"/proc/{switch.pid}/fd").stdout.split())


def width(switch, tap="tap0"):
    return len(switch.datapath().port_ids[tap])


def controller_arrivals(switch, **options):
    guest = switch.guest
    monitor = guest.start("ovs-ofctl", "--pidfile", "monitor", "br0", 200, "-P", "nxt_packet_in")
    eventually(
        lambda: not guest.run("ovs-appctl", "-t", "ovs-ofctl", "ofctl/barrier", check=False).status
    )
    assert switch.send(**options).delivered == options["count"]
    # A handler may deliver the packet before it has passed the copy on.
    guest.run("ovs-appctl", "revalidator/wait")
    guest.run("ovs-appctl", "-t", "ovs-ofctl", "ofctl/barrier")
    guest.run("ovs-appctl", "-t", "ovs-ofctl", "exit")
    done = monitor.wait()
    return (done.stdout + done.stderr).count("NXT_PACKET_IN")


def first_handler_count(host, build):
    """Restarts ovs-vswitchd in a time namespace where the system has only just booted."""
    guest, switch = host.guest, host.start(build, DEFAULTS)
    guest.run("kill", switch.pid)
    eventually(lambda: guest.run("test", "-e", f"/proc/{switch.pid}", check=False).status)
    host.running, log = "", f"/tmp/{build}.log"
    uptime_s = int(float(guest.read("/proc/uptime").split()[0]))
    guest.run(
        *("unshare", "--time", "--fork", f"--monotonic=-{uptime_s}"),
        *("ovs-vswitchd", "--detach", "--pidfile", f"--log-file={log}"),
    )
    return int(re.search(r"n-handler-threads to (\d+)", guest.read(log))[1])


class EitherMode:
    @pytest.mark.parametrize("flows", [1, 16])
    def test_a_burst_stays_in_order(self, switch, flows):
        switch.configure({"flow-limit": 0})
        before = switch.datapath()
        traffic = switch.send(count=1000, flows=flows, cpu=1)
        assert switch.datapath().missed - before.missed == 1000
        assert (traffic.delivered, traffic.reordered, traffic.duplicated) == (1000, 0, 0)

    def test_slow_path_and_controller_upcalls_survive_a_new_handler_count(self, switch):
        guest = switch.guest
        # What the datapath is said not to support, ovs-vswitchd does on the slow path.
        guest.run("ovs-appctl", "dpif/set-dp-features", "br0", "trunc", "false")
        switch.forward(
            "in_port=tap0,actions=out,controller",
            "in_port=tap1,actions=output(port=out,max_len=100)",
        )
        try:
            for count in (HANDLERS, 2):
                switch.configure({"n-handler-threads": count})
                before = switch.datapath()
                assert switch.send("tap1", lockstep=True, **ONE_FLOW).delivered == 8
                assert "slow_path(action)" in guest.run("ovs-appctl", "dpctl/dump-flows").stdout
                assert controller_arrivals(switch, lockstep=True, **ONE_FLOW) == 8
                assert switch.datapath().hit - before.hit >= 8
            assert handlers(switch) == 2
        finally:
            switch.forward(FORWARD)

    def test_sflow_samples_survive_a_new_handler_count(self, switch):
        guest = switch.guest
        guest.run(
            *("ovs-vsctl", "--id=@s", "create", "sflow", "agent=lo", 'target="127.0.0.1:6343"'),
            *("sampling=1", "polling=0", "--", "set", "Bridge", "br0", "sflow=@s"),
        )
        try:
            for count in (HANDLERS, 2):
                switch.configure({"n-handler-threads": count})
                assert switch.send(out=None, sflow=6343, **ONE_FLOW).delivered == 8
        finally:
            guest.run("ovs-vsctl", "clear", "Bridge", "br0", "sflow")

    def test_pinned_daemon_and_offline_cpu(self, host):
        guest, online = host.guest, "/sys/devices/system/cpu/cpu1/online"
        ovs_guest.stop(guest)
        host.running = ""
        build = host.builds["patched"].folder.name
        try:
            guest.put(online, "0")
            guest.run("taskset", "-c", "2", "ovs-control", "start", build, "n-handler-threads=0")
            guest.run("ovs-upcall-bridge", "tap0")
            switch = Switch(guest, int(guest.read("/run/openvswitch/ovs-vswitchd.pid")))
            assert "Cpus_allowed_list:\t2\n" in guest.read(f"/proc/{switch.pid}/status")
            assert forwards(switch)
        finally:
            guest.put(online, "1")
        assert forwards(switch, cpu=1)

    def test_ports_come_and_go_under_traffic(self, switch):
        guest = switch.guest
        steady = switch.start_sending(count=10_000, gap_ms=20)
        for remove in (("ovs-vsctl", "del-port", "tap2"), ("ip", "link", "delete", "tap2")):
            guest.run("ovs-upcall-bridge", "tap2")
            assert forwards(switch, "tap2")
            # Removed with upcalls of its own still queued.
            switch.send("tap2", out=None, count=500, cpu=2)
            guest.run(*remove)
        guest.run("ovs-vsctl", "del-port", "tap2")
        traffic = switch.stop_sending(steady)
        assert traffic.delivered == traffic.sent > 0

    def test_restart_downgrade_and_upgrade(self, host, switch):
        steady = switch.start_sending("tap1", out=None, count=100_000, gap_ms=100)
        per_cpu = switch.datapath().per_cpu
        for build in ("stock", "patched", "patched"):
            switch = host.start(build)
            assert forwards(switch), build
            assert switch.datapath().per_cpu == per_cpu

        # The documented way to 2.15, and back.
        switch.configure({"upcall-dispatch-mode": "per-vport"})
        assert forwards(host.start("legacy"))
        switch = host.start("patched", DEFAULTS)
        assert forwards(switch)
        assert switch.datapath().per_cpu == per_cpu
        switch.stop_sending(steady)


class TestStockKernel(EitherMode):
    @pytest.fixture(scope="class", params=BASES)
    @classmethod
    def host(cls, request, rig, tmp_path_factory):
        with booted(rig, shared.LINUX, request.param, tmp_path_factory.mktemp("stock")) as host:
            yield host

    def test_a_port_costs_one_descriptor(self, switch):
        taps = [f"idle{number}" for number in range(12)]
        eventually(lambda: all(len(ids) == 1 for ids in switch.datapath().port_ids.values()))
        before = descriptors(switch)
        switch.guest.run("ovs-upcall-bridge", *taps)
        grown = descriptors(switch) - before
        switch.guest.run("ovs-vsctl", *(word for tap in taps for word in ("--", "del-port", tap)))
        assert len(taps) / 2 <= grown < 2 * len(taps)

    def test_a_busy_port_is_spread_until_it_calms_down(self, switch):
        def is_spread():
            """A spread lasts 5 s, which a busy host can let pass between two commands."""
            switch.purge()
            assert switch.send(count=1000, cpu=1).delivered == 1000
            ids = switch.datapath().port_ids
            woken = switch.send(count=100, gap_ms=2, watch=switch.pid).handlers
            return (
                len(set(ids["tap0"])) == CPUS
                and not set(ids["tap0"]) & set(ids["tap1"])
                and sum(thread.wakeups > 0 for thread in woken) >= CPUS
            )

        assert any(is_spread() for _ in range(3))
        eventually(lambda: width(switch) == 1)
        assert forwards(switch)

    @pytest.mark.nightly
    def test_order_holds_while_busy_ports_compete_for_spreads(self, switch):
        guest, taps = switch.guest, [f"busy{number}" for number in range(6)]
        guest.run("ovs-upcall-bridge", *taps)
        switch.configure({"flow-limit": 0})
        guest.run("ovs-appctl", "vlog/set", "dpif_netlink:file:dbg")
        for tap in taps[:4]:
            switch.send(tap, count=500, flows=16, cpu=0)
        # These lose their spreads while they are sending, to the ports below.
        light = [
            switch.start_sending(tap, count=10**5, flows=16, gap_ms=8, cpu=0) for tap in taps[:4]
        ]
        for _ in range(4):
            heavy = [switch.start_sending(tap, count=4000, flows=16, cpu=1) for tap in taps[4:]]
            for traffic in map(Traffic.of, heavy):
                assert (traffic.delivered, traffic.reordered) == (4000, 0)
            assert sum(len(ids) > 1 for ids in switch.datapath().port_ids.values()) <= 4
        for traffic in map(switch.stop_sending, light):
            assert (traffic.delivered, traffic.reordered) == (traffic.sent, 0)
        guest.run("ovs-appctl", "vlog/set", "dpif_netlink:file:info")
        assert "returning port" in guest.read(ovs_guest.LOG)
        guest.run("ovs-vsctl", *(word for tap in taps for word in ("--", "del-port", tap)))

    @pytest.mark.parametrize(
        ("mode", "warning"), [("per-cpu", "does not support"), ("sideways", "is not")]
    )
    def test_a_mode_that_cannot_be_had_is_reported(self, switch, mode, warning):
        switch.configure({"upcall-dispatch-mode": mode})
        log = switch.guest.read(ovs_guest.LOG).splitlines()
        assert any("|WARN|" in line and mode in line and warning in line for line in log)
        assert forwards(switch)


class TestPatchedKernel(EitherMode):
    @pytest.fixture(scope="class", params=BASES)
    @classmethod
    def host(cls, request, rig, tmp_path_factory):
        logs = tmp_path_factory.mktemp("patched")
        with booted(rig, shared.PATCHED_LINUX, request.param, logs) as host:
            yield host

    def test_handlers_are_capped_and_every_cpu_has_a_live_socket(self, switch):
        for asked, expected in ((HANDLERS, CPUS), (3, 3), (1, 1)):
            switch.configure({"n-handler-threads": asked})
            ids = switch.datapath().cpu_ids
            sockets = switch.guest.read("/proc/net/netlink").splitlines()[1:]
            assert (len(ids), len(set(ids)), handlers(switch)) == (CPUS, expected, expected)
            assert set(ids) <= {int(line.split()[2]) for line in sockets}
            assert forwards(switch)

    @pytest.mark.nightly
    def test_every_cpu_gets_a_handler_just_after_boot(self, host):
        assert first_handler_count(host, "patched") == CPUS
        if host.base == "ovs-3.1":
            assert first_handler_count(host, "stock") < CPUS

    @pytest.mark.nightly
    @pytest.mark.parametrize(
        ("build", "limit"), [("stock", HANDLERS), ("patched", HANDLERS), ("patched", 2)]
    )
    def test_no_queued_upcall_is_lost_when_flow_restore_wait_ends(self, host, build, limit):
        settings = {**DEFAULTS, "n-handler-threads": limit, "flow-restore-wait": "true"}
        switch = host.start(build, settings)
        host.running = ""
        before = switch.datapath()
        steady = switch.start_sending(count=10**6, gap_ms=1, patience_ms=2000)
        eventually(lambda: switch.datapath().lost > before.lost)
        switch.configure({"flow-restore-wait": "false"})
        traffic = switch.stop_sending(steady)
        # The kernel counts what it could not queue, since nothing was listening yet.
        assert traffic.delivered == traffic.sent - (switch.datapath().lost - before.lost) > 0

    def test_a_forced_mode_survives_the_tools(self, host, switch):
        guest = switch.guest
        switch.configure({"upcall-dispatch-mode": "per-vport"})
        guest.run("ovs-dpctl", "show")
        guest.run("ovs-appctl", "dpctl/show")
        assert not switch.datapath().per_cpu
        assert "restoring" not in guest.read(ovs_guest.LOG)
        assert forwards(switch)

        guest.run(f"/opt/virtfix/ovs/{host.builds['stock'].folder.name}/bin/ovs-dpctl", "show")
        eventually(lambda: not switch.datapath().per_cpu)
        assert "restoring" in guest.read(ovs_guest.LOG)
        assert forwards(switch)

        switch.configure({"upcall-dispatch-mode": "per-cpu"})
        assert switch.datapath().per_cpu
        assert forwards(switch)

    def test_recirculated_packets_stay_in_order_while_handlers_move(self, switch):
        switch.configure({"flow-limit": 0})
        switch.forward("ip,actions=ct(table=1)", f"table=1,{FORWARD}")
        try:
            # Not the main thread, which would react by changing the number of handlers.
            threads = switch.guest.run("ps", "-Lo", "tid=,comm=", switch.pid).stdout
            tids = " ".join(re.findall(r"(\d+) +handler", threads)).encode()
            assert len(tids.split()) == CPUS
            before = switch.datapath()
            burst = switch.start_sending(count=2000, flows=1, cpu=1)
            for cpus in ("0", "2", "3", "1", "0", "2", f"0-{CPUS - 1}"):
                switch.guest.run("xargs", "-n1", "taskset", "-pc", cpus, stdin=tids)
            traffic = Traffic.of(burst)
            after = switch.datapath()
            assert (after.missed - before.missed, after.lost - before.lost) == (4000, 0)
            # On a slow host not all need arrive. With no flow to hold a recirculation id, OVS
            # keeps it only for seconds, and a second pass that has queued for longer is dropped.
            assert traffic.delivered > 0
            assert traffic.reordered == 0
        finally:
            switch.forward(FORWARD)

    def test_a_malformed_id_array_changes_nothing(self, switch):
        before = switch.datapath()
        for size in (0, 1, 3, 6, 4 * CPUS + 2):
            assert answer(switch, "set-ids", size) == errno.EINVAL
        after = switch.datapath()
        assert (after.features, after.cpu_ids) == (before.features, before.cpu_ids)
        assert forwards(switch)

    def test_short_and_long_id_arrays(self, switch):
        for size, kept in ((4, 1), (64_000, CPUS)):
            assert answer(switch, "set-ids", size) == 0
            before = switch.datapath()
            assert before.cpu_ids == [0x01010101] * kept
            switch.send(out=None, count=CPUS)
            assert switch.datapath().lost - before.lost == CPUS
        switch.configure({"n-handler-threads": 2})
        assert forwards(switch)

    def test_a_failed_creation_leaks_no_array(self, switch):
        def small_objects():
            # Otherwise the free objects in each CPU's own slabs count as in use.
            switch.guest.put("/sys/kernel/slab/kmalloc-64/shrink", "1")
            return int(
                re.search(r"^kmalloc-64 +(\d+)", switch.guest.read("/proc/slabinfo"), re.M)[1]
            )

        before = small_objects()
        assert answer(switch, "recreate", 1500) == errno.EEXIST
        eventually(lambda: small_objects() - before < 750)

    def test_2_15_needs_a_fresh_datapath_after_per_cpu_mode(self, host):
        host.start("stock")
        legacy = host.start("legacy")
        assert legacy.datapath().per_cpu
        assert legacy.send(count=CPUS, patience_ms=500).delivered == 0

        # The documented way from a build that has no upcall-dispatch-mode.
        ovs_guest.stop(host.guest)
        host.guest.run("ovs-dpctl", "del-dp", DATAPATH)
        assert forwards(host.start("legacy"))
        upgraded = host.start("stock")
        assert upgraded.datapath().per_cpu
        assert forwards(upgraded)


def answer(switch, command, number):
    reply = switch.guest.run("ovs-datapath", command, DATAPATH, number).stdout
    return int(re.fullmatch(r'\{"errno": (\d+)\}\n', reply)[1])
