"""What the upcall scenarios share: their variants, their machine, and a switch to send through."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel

from virtfix.builds import programs
from virtfix.builds.kernel import Kernel
from virtfix.builds.ovs import OvsBuild
from virtfix.builds.rig import Recipe, Rig
from virtfix.core.paths import GUEST
from virtfix.measure.scenario import Trial, Variant
from virtfix.scenarios._waiting import happens
from virtfix.vm.guest import Guest, Job
from virtfix.vm.machine import Machine
from virtfix.workloads.ovs import guest as ovs_guest

DATAPATH = "ovs-system"
_OVERFLOW_TIMEOUT_S = 60

LINUX = Recipe("linux-5.10")
PATCHED_LINUX = LINUX.cured("ovs-upcall")
OVS = Recipe("ovs-3.5")
PATCHED_OVS = OVS.cured("ovs-upcall")
LEGACY_OVS = Recipe("ovs-2.15", reference=True)

LEGACY = Variant("legacy", "Linux 5.10, Debian's OVS 2.15", (LINUX, LEGACY_OVS))
STOCK = Variant("stock", "Linux 5.10 and OVS, unpatched", (LINUX, OVS))
KERNEL = Variant("kernel", "Patched kernel module, unpatched OVS", (PATCHED_LINUX, OVS))
USERSPACE = Variant("userspace", "Unpatched kernel, patched OVS", (LINUX, PATCHED_OVS))
PATCHED = Variant("patched", "Both patched", (PATCHED_LINUX, PATCHED_OVS))
UPSTREAM = Variant(
    "upstream", "Linux 6.1, unpatched OVS", (Recipe("linux-6.1", reference=True), OVS)
)


def machine(rig: Rig, kernel: Kernel, cpus: int, *builds: OvsBuild) -> Machine:
    tools = (
        programs.build(rig, "ovs-misses", ["rig/guest/ovs-misses.c"]),
        programs.build(
            rig, "ovs-datapath", ["rig/guest/ovs-datapath.c"], libraries=["libnl-genl-3.0"]
        ),
        GUEST / "ovs-upcall-bridge",
    )
    # Room for a full socket buffer on each CPU.
    memory_mib = max(1024, 512 + 32 * cpus)
    return ovs_guest.install(Machine(kernel, cpus, memory_mib=memory_mib, programs=tools), *builds)


def machine_of(trial: Trial) -> Machine:
    return machine(trial.rig, trial.kernel(), trial.integer("cpus"), trial.ovs())


class Datapath(BaseModel):
    """The kernel's own account, from `ovs-datapath show`."""

    features: int
    per_cpu: bool
    hit: int
    missed: int
    lost: int
    flows: int
    #: Netlink ids. Linux 6.1 does not report those of the CPUs.
    cpu_ids: list[int]
    port_ids: dict[str, list[int]]


class Thread(BaseModel):
    name: str
    wakeups: int
    migrations: int
    running_ms: float
    waiting_ms: float


class Traffic(BaseModel):
    """What became of one run of `ovs-misses`."""

    sent: int
    delivered: int
    duplicated: int
    reordered: int
    seconds: float
    delays_us: list[int]
    threads: list[Thread]

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls.model_validate_json(job.wait().stdout)

    @property
    def handlers(self) -> list[Thread]:
        return [thread for thread in self.threads if thread.name.startswith("handler")]


@dataclass(frozen=True)
class Switch:
    """A running ovs-vswitchd whose bridge forwards from its taps to the device `out`."""

    guest: Guest
    pid: int

    @classmethod
    def start(
        cls,
        guest: Guest,
        build: OvsBuild,
        settings: Mapping[str, object] | None = None,
        taps: tuple[str, ...] = ("tap0", "tap1"),
        cpus: str | None = None,
    ) -> Self:
        """Takes over the database and the datapath from whichever build is running."""
        ovs_guest.stop(guest)
        pid = ovs_guest.start(guest, build, settings, cpus=cpus)
        guest.run("ovs-upcall-bridge", *taps)
        return cls(guest, pid)

    def configure(self, settings: Mapping[str, object]) -> None:
        """Returns when ovs-vswitchd has acted on these other_config settings."""
        pairs = (f"other_config:{key}={value}" for key, value in settings.items())
        self.guest.run("ovs-vsctl", "set", "Open_vSwitch", ".", *pairs)
        # It changes its threads one turn of its loop later, and the flow limit one dump later.
        for _ in range(2):
            self.guest.run("ovs-appctl", "revalidator/wait")

    def forward(self, *rules: str) -> None:
        """Replaces the OpenFlow rules, and forgets the datapath's flows."""
        text = "\n".join(rules).encode()
        self.guest.run("ovs-ofctl", "-O", "OpenFlow13", "replace-flows", "br0", "-", stdin=text)
        self.purge()

    def purge(self) -> None:
        self.guest.run("ovs-appctl", "revalidator/purge")

    def datapath(self) -> Datapath:
        return Datapath.model_validate_json(self.guest.run("ovs-datapath", "show", DATAPATH).stdout)

    def start_sending(
        self, tap: str = "tap0", out: str | None = "out", **options: int | str
    ) -> Job:
        """`options` are those of `ovs-misses`, with underscores."""
        words = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in options.items()
        ]
        return self.guest.start("ovs-misses", "--in", tap, *(("--out", out) if out else ()), *words)

    def send(self, tap: str = "tap0", out: str | None = "out", **options: int | str) -> Traffic:
        return Traffic.of(self.start_sending(tap, out, **options))

    def flood(self, cpu: int, tap: str = "tap0") -> Job:
        """Starts an endless flood of new flows, and waits for it to overflow its queues."""
        lost = self.datapath().lost
        flood = self.start_sending(tap, out=None, count=2**31 - 1, cpu=cpu)
        happens(lambda: self.datapath().lost != lost, _OVERFLOW_TIMEOUT_S, pause_s=0.5)
        return flood

    def stop_sending(self, job: Job) -> Traffic:
        self.guest.run("kill", job.pid)
        return Traffic.of(job)
