"""Open vSwitch in a guest: which builds it has, and starting and stopping them."""

from collections.abc import Mapping
from dataclasses import replace

from virtfix.builds.ovs import OvsBuild
from virtfix.core.cache import file_digest
from virtfix.core.paths import GUEST
from virtfix.errors import RigError
from virtfix.vm.guest import COMMAND_TIMEOUT_S, Guest
from virtfix.vm.machine import Machine

LOG = "/var/log/openvswitch/ovs-vswitchd.log"


def install(machine: Machine, *builds: OvsBuild) -> Machine:
    """The same machine with these builds on its disk."""
    files = {f"ovs/{build.folder.name}": build.folder for build in builds}
    programs = (*machine.programs, GUEST / "ovs-control")
    return replace(machine, files={**machine.files, **files}, programs=programs)


def start(
    guest: Guest,
    build: OvsBuild,
    other_config: Mapping[str, object] | None = None,
    timeout_s: float = COMMAND_TIMEOUT_S,
    cpus: str | None = None,
) -> int:
    """Start a build and put its tools on the PATH. Returns the id of its ovs-vswitchd.

    The database and the datapath of an earlier build are kept, as they are in an upgrade.
    `cpus` confines the daemons from their start, as systemd's CPUAffinity= does.
    """
    guest.modprobe("openvswitch")
    settings = (f"{key}={value}" for key, value in (other_config or {}).items())
    confined = ("taskset", "--cpu-list", cpus) if cpus else ()
    guest.run(*confined, "ovs-control", "start", build.folder.name, *settings, timeout_s=timeout_s)
    pid = int(guest.read("/run/openvswitch/ovs-vswitchd.pid"))
    running = guest.run("sha256sum", f"/proc/{pid}/exe").stdout.split()[0]
    if running != file_digest(build.folder / "bin" / "ovs-vswitchd"):
        raise RigError(
            f"The guest runs another ovs-vswitchd than {build.folder}.", guest.command_log
        )
    return pid


def counter(guest: Guest, name: str, timeout_s: float = COMMAND_TIMEOUT_S) -> int:
    """One of ovs-vswitchd's coverage counters. Asking wakes its main thread."""
    return int(guest.run("ovs-appctl", "coverage/read-counter", name, timeout_s=timeout_s).stdout)


def stop(guest: Guest) -> None:
    guest.run("ovs-control", "stop")
