"""`kvm-xcr0` with the boot option `nompx`, which only a patched kernel knows."""

from dataclasses import replace

from virtfix.builds.rig import Recipe
from virtfix.measure.scenario import Variant
from virtfix.scenarios.kvm_xcr0 import SCENARIO as _WITH_SETTINGS
from virtfix.workloads import kvm as kvm_guest

#: The oldest base on which nopku takes PKRU out of XCR0.
_LINUX = Recipe("linux-6.12")

SCENARIO = replace(
    _WITH_SETTINGS,
    name="kvm-nompx",
    summary="XSETBV instructions around each exit, on a host booted with nopku and nompx",
    variants=(
        Variant("stock", "Debian's kernel, which ignores nompx", (_LINUX,)),
        Variant("patched", "With the option", (_LINUX.cured("kvm-nompx"),)),
    ),
    machine=lambda trial: kvm_guest.machine(trial.rig, trial.kernel(), "nopku", "nompx"),
    supporting=True,
)
