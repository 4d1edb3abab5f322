"""XSETBV on entry and exit, for a guest without MPX and PKU."""

import re

from virtfix.builds.kernel import Kernel
from virtfix.builds.rig import Recipe
from virtfix.errors import RigError
from virtfix.measure.scenario import Case, Metric, Scenario, Trial, Variant
from virtfix.vm.guest import Guest
from virtfix.vm.machine import Machine
from virtfix.workloads import kvm as kvm_guest

_XSETBV = b"\x0f\x01\xd1"
_MPX_AND_PKU = 0x218
_LINUX = (Recipe("linux-5.10"),)


#: In 6.1, nopku leaves PKRU in XCR0.
_NOPKU_SUFFICES = (6, 12)


def _setting(kernel: Kernel) -> tuple[str, ...]:
    image = (kernel.folder / "vmlinux").read_bytes()
    release = tuple(map(int, re.findall(r"\d+", kernel.release)[:2]))
    if b"nompx\0" in image and release >= _NOPKU_SUFFICES:
        return ("nopku", "nompx")
    # Kernels that know clearcpuid's features by name may have renumbered them.
    return ("clearcpuid=mpx,pku",) if b"unknown CPU flag" in image else ("clearcpuid=302,515",)


def machine(trial: Trial) -> Machine:
    kernel = trial.kernel()
    arguments = {"stock": (), "nopku": ("nopku",), "patched": _setting(kernel)}
    return kvm_guest.machine(trial.rig, kernel, *arguments[trial.variant.name])


def measure(trial: Trial, guest: Guest) -> dict[str, float]:
    # The functions around the instruction run whether or not it does.
    probes = kvm_guest.instructions(trial.kernel(), "kvm", _XSETBV)
    if not probes:
        raise RigError("kvm.ko has no XSETBV instruction to count.")
    kvm_guest.load(guest)
    outcome = kvm_guest.run(
        guest,
        "exits",
        trial.integer("exits"),
        f"--hide-xcr0={_MPX_AND_PKU}",
        count=[kvm_guest.EXIT, *probes],
    )
    if not outcome.xcr0:
        raise RigError("The test guest runs without XSAVE.", guest.command_log)
    exits, *executed = outcome.counts
    return {"xsetbv_per_exit": sum(executed) / exits}


SCENARIO = Scenario(
    name="kvm-xcr0",
    summary="XSETBV instructions around each exit of a nested guest without MPX and PKU",
    variants=(
        Variant("stock", "A host with MPX and PKU", _LINUX),
        Variant("nopku", "Booted with nopku, which is not enough", _LINUX),
        Variant("patched", "Booted with both out of XCR0; on 5.10 that takes no patch", _LINUX),
    ),
    pair=("stock", "patched"),
    cases=(Case("cpuid", {"exits": 1000}),),
    metrics={"xsetbv_per_exit": Metric("ratio", "lower")},
    machine=machine,
    measure=measure,
    allowed={"exits": range(100, 100_001)},
    skip=kvm_guest.needs(mpx="it has no such state to take out of XCR0"),
)
