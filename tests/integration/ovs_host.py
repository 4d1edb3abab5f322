"""A guest with Open vSwitch, for tests that expect the same of stock and patched builds."""

import json
import re
import shlex
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest

from virtfix.builds import kernel
from virtfix.builds import ovs as ovs_build
from virtfix.builds.rig import Recipe
from virtfix.scenarios._ovs_stats import PATCHED_OVS, STOCK_OVS, ip_batch
from virtfix.vm import qemu
from virtfix.vm.guest import Guest
from virtfix.vm.machine import Machine
from virtfix.workloads.ovs import guest as ovs_guest
from waiting import until as eventually

nightly = pytest.mark.nightly
#: Longer than a small host ever holds back a reconfiguration.
QUIET_S = 1.2
BUILDS = [
    pytest.param(PATCHED_OVS, id="patched-3.5"),
    pytest.param(STOCK_OVS, id="stock-3.5", marks=nightly),
    *(
        pytest.param(replace(recipe, base=f"ovs-{base}"), id=f"{name}-{base}", marks=nightly)
        for base in ("3.1", "4.0")
        for name, recipe in (("patched", PATCHED_OVS), ("stock", STOCK_OVS))
    ),
]


@dataclass
class Host:
    guest: Guest
    recipe: Recipe

    def run(self, *commands, check=True):
        """Returns the output of the last."""
        done = [self.guest.run(*shlex.split(command), check=check) for command in commands]
        return done[-1].stdout

    def ip(self, *commands):
        ip_batch(self.guest, *commands)

    def column(self, interface, name):
        return self.run(f"ovs-vsctl get Interface {interface} {name}").strip().strip('"')

    def counter(self, name):
        return ovs_guest.counter(self.guest, name)

    def links(self):
        return {link["ifname"]: link for link in json.loads(self.run("ip -json link"))}

    def datapath_numbers(self):
        rows = re.findall(r"(?m)^ +(\S+) \d+/(\d+):", self.run("ovs-appctl dpif/show"))
        return dict(rows)

    def settle(self):
        def quiet():
            before = self.counter("bridge_reconfigure")
            time.sleep(QUIET_S)
            return self.counter("bridge_reconfigure") == before

        eventually(quiet)

    def unrelated_event(self):
        self.ip(f"link set noise alias {time.monotonic_ns()}")

    def add_tap(self, name):
        self.ip(f"tuntap add {name} mode tap", f"link set {name} up")
        self.run(f"ovs-vsctl add-port br0 {name}")

    def add_row(self, prefix, ports=20):
        """One port straight after another, as in a boot storm."""
        names = [f"{prefix}{number}" for number in range(ports)]
        self.ip(*(f"link add {name} type dummy" for name in names))
        self.run(*(f"ovs-vsctl add-port br0 {name}" for name in names))

    def move_internal_port_away(self, name):
        self.run(f"ovs-vsctl add-port br0 {name} -- set Interface {name} type=internal")
        self.ip("netns add away", f"link set {name} netns away")

    @contextmanager
    def stopped(self, daemon):
        pid = int(self.guest.read(f"/run/openvswitch/{daemon}.pid"))
        self.run(f"kill -STOP {pid}")
        try:
            yield
        finally:
            self.run(f"kill -CONT {pid}")

    def flood(self, events):
        self.ip(*(f"link set noise alias {number}" for number in range(events)))

    def overflow(self):
        """ovs-vswitchd must be stopped."""

        def drops():
            rows = [line.split() for line in self.guest.read("/proc/net/netlink").splitlines()[1:]]
            return [int(row[8]) for row in rows if row[1] == "0" and int(row[3], 16) & 1]

        before = drops()
        eventually(lambda: self.flood(1000) or all(map(int.__gt__, drops(), before)))


@contextmanager
def boot(rig, recipe, logs):
    build = ovs_build.build(rig, recipe)
    machine = ovs_guest.install(Machine(kernel.build(rig, Recipe("linux-5.10"))), build)
    with qemu.boot(rig, machine, logs) as guest:
        host = Host(guest, recipe)
        host.run("modprobe -a tun 8021q ip_gre sch_ingress sch_htb", "modprobe dummy numdummies=0")
        # Addresses that come and go by themselves would be events that no test has asked for.
        guest.put("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1")
        # Only a link that is up has an event for a new alias.
        host.ip("link add noise up type dummy")
        ovs_guest.start(guest, build)
        yield host
