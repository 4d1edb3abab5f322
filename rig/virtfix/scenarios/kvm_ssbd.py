"""MSR writes on entry and exit because the guest's process is sandboxed."""

from virtfix import kvmguest
from virtfix.guest import Guest
from virtfix.machine import Machine
from virtfix.scenario import Case, Metric, Scenario, Trial, Variant

#: SSBD is in SPEC_CTRL. Older AMD CPUs, like the emulated one, have it in LS_CFG or VIRT_SPEC_CTRL.
_WRITE = "msr/write_msr:msr == 0x48 || msr == 0xc0011020 || msr == 0xc001011f"


def machine(trial: Trial) -> Machine:
    arguments = str(trial.variant.options.get("arguments", "")).split()
    return kvmguest.machine(trial.rig, trial.kernel(), "mitigations=auto", *arguments)


def measure(trial: Trial, guest: Guest) -> dict[str, float]:
    kvmguest.load(guest)
    options = ["--sandbox"] if trial.params["sandbox"] else []
    count = [kvmguest.EXIT, _WRITE]
    exits, writes = kvmguest.run(
        guest, "exits", trial.integer("exits"), *options, count=count
    ).counts
    mode = guest.read("/sys/devices/system/cpu/vulnerabilities/spec_store_bypass")
    return {"ssbd_writes_per_exit": writes / exits, "ssbd_on_request": int("via prctl" in mode)}


SCENARIO = Scenario(
    name="kvm-ssbd",
    summary="Writes of the SSBD bit around each exit of a sandboxed nested guest",
    variants=(
        Variant("stock", "Linux 5.10, unpatched", (kvmguest.STOCK,)),
        Variant(
            "setting",
            "Unpatched, and booted with prctl for both",
            (kvmguest.STOCK,),
            {"arguments": "spec_store_bypass_disable=prctl spectre_v2_user=prctl"},
        ),
        Variant("patched", "With the kvm stack", (kvmguest.PATCHED,)),
        Variant(
            "undone",
            "Patched, and booted with the old default",
            (kvmguest.PATCHED,),
            {"arguments": "spec_store_bypass_disable=seccomp spectre_v2_user=seccomp"},
        ),
    ),
    pair=("stock", "patched"),
    cases=(
        Case("sandboxed", {"sandbox": True, "exits": 1000}),
        Case("no-sandbox", {"sandbox": False}, variants=("stock",)),
    ),
    metrics={
        "ssbd_writes_per_exit": Metric("ratio", "lower"),
        "ssbd_on_request": Metric("flag", "higher"),
    },
    machine=machine,
    measure=measure,
    allowed={"exits": range(100, 100_001)},
    shares_boots=True,
    supporting=True,
)
