"""The scenarios of large hosts and of floods, and real link protocols during a flood."""

import re
from dataclasses import replace

import pytest

from virtfix.builds import kernel
from virtfix.builds import ovs as ovs_build
from virtfix.scenarios import _ovs_upcall as shared
from virtfix.scenarios._ovs_stats import ip_batch
from virtfix.vm import qemu
from virtfix.workloads.ovs import guest as ovs_guest
from waiting import until as eventually

pytestmark = pytest.mark.nightly

KERNELS = ["linux-5.10", "linux-6.1", "linux-6.12", "linux-7.2"]
FLOOD_CPU = 1


def test_host_life(prove):
    prove("ovs-host-life", cases=["ports", "small", "routes", "tunnels"])


@pytest.mark.parametrize("base", KERNELS)
def test_fair_share(prove, base):
    prove("ovs-fair-share", bases=[base])


def link_protocols(guest):
    """Both ends of a veth pair speak LACP and BFD, and receive on the CPU of the flood."""
    ip_batch(guest, "link add east up type veth peer name west", "link set west up")
    for name in ("east", "west"):
        guest.put(f"/sys/class/net/{name}/queues/rx-0/rps_cpus", f"{1 << FLOOD_CPU:x}")
        guest.run(
            *f"ovs-vsctl add-port br0 {name} lacp=active other_config:lacp-time=fast".split(),
            *f"-- set Interface {name} bfd:enable=true bfd:min_tx=1000".split(),
        )
    guest.run("ovs-appctl", "vlog/set", "bfd:file:dbg")
    guest.run("ovs-appctl", "vlog/disable-rate-limit", "bfd")


def received_and_handled(guest):
    frames = int(guest.read("/sys/class/net/east/statistics/rx_packets"))
    lacp = re.search(r"RX PDUs: (\d+)", guest.run("ovs-appctl", "lacp/show-stats", "east").stdout)
    bfd = guest.run("grep", "-c", "east: Received BFD", ovs_guest.LOG, check=False).stdout
    return frames, int(lacp[1]) + int(bfd)


def at_a_calm_moment(guest):
    """Counts that are not torn by a frame in between."""

    def steady():
        first, second = received_and_handled(guest), received_and_handled(guest)
        return first == second and first

    return eventually(steady)


@pytest.mark.parametrize("base", KERNELS)
def test_sessions_lose_nothing_and_the_module_unloads_after_a_flood(rig, tmp_path, base):
    linux = kernel.build(rig, replace(shared.PATCHED_LINUX, base=base))
    build = ovs_build.build(rig, shared.OVS)
    with qemu.boot(rig, shared.machine(rig, linux, 4, build), tmp_path) as guest:
        switch = shared.Switch.start(guest, build)
        link_protocols(guest)
        frames, handled = at_a_calm_moment(guest)
        lost = switch.datapath().lost
        flood = switch.flood(FLOOD_CPU)
        eventually(lambda: received_and_handled(guest)[0] > frames + 40)
        switch.stop_sending(flood)
        assert switch.datapath().lost > lost + 1000
        eventually(lambda: int.__sub__(*at_a_calm_moment(guest)) <= frames - handled)

        # The module then still holds a socket whose reader is gone.
        switch.flood(FLOOD_CPU)
        guest.run("kill", "-KILL", switch.pid)
        guest.run("ovs-dpctl", "del-dp", shared.DATAPATH)
        eventually(lambda: not guest.run("rmmod", "openvswitch", check=False).status)
        assert not re.findall(r".*(?:WARNING:|BUG:).*", guest.run("dmesg").stdout)
