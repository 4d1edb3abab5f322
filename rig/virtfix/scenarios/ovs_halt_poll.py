"""The harm that the herd does: woken handlers end the halt polls of idle vCPUs."""

from virtfix.errors import InputError, RigError
from virtfix.measure.scenario import Case, Metric, Scenario, Trial
from virtfix.scenarios import _ovs_upcall as shared
from virtfix.vm.guest import Guest
from virtfix.vm.machine import Machine
from virtfix.workloads import kvm as kvm_guest

#: Emulated time is stretched, and no poll may end merely because its time is up.
_POLL_NS = 1_000_000_000
_SETTLE_MS = 1500
#: A poll ends as soon as another task can run, and the vCPU goes to sleep in favour of that task.
_CUT_BY_HANDLER = (
    'sched/sched_switch:prev_comm == "vcpu" && prev_state == 1 && next_comm ~ "handler*"'
)
_SLEPT = "kvm/kvm_vcpu_wakeup:waited == 1"
_POLLED = "kvm/kvm_vcpu_wakeup:waited == 0"


def machine(trial: Trial) -> Machine:
    if trial.params["confined"] and not trial.integer("free_cpus"):
        raise InputError("`confined` keeps OVS to the CPUs without a vCPU. Set free_cpus above 0.")
    return kvm_guest.host(trial.rig, shared.machine_of(trial))


def measure(trial: Trial, guest: Guest) -> dict[str, float]:
    guest.modprobe("kvm", f"halt_poll_ns={_POLL_NS}", f"halt_poll_ns_grow_start={_POLL_NS}")
    kvm_guest.load(guest)
    settings = {"n-handler-threads": trial.integer("handlers")}
    cpus = trial.integer("cpus")
    free = min(trial.integer("free_cpus"), cpus - 1)
    affinity = f"0-{free - 1}" if trial.params["confined"] else None
    switch = shared.Switch.start(guest, trial.ovs(), settings, cpus=affinity)
    switch.send(count=cpus, lockstep=True)

    sender = ["ovs-misses", "--in=tap0", "--out=out", "--lockstep", f"--settle-ms={_SETTLE_MS}"]
    sender += [f"--count={trial.integer('misses')}", f"--gap-ms={trial.integer('gap_ms')}"]
    before = switch.datapath()
    idle = kvm_guest.command([_CUT_BY_HANDLER, _SLEPT, _POLLED], "idle", *sender)
    done = guest.run("taskset", "--cpu-list", f"{free}-{cpus - 1}", *idle)
    upcalls = switch.datapath().missed - before.missed

    sent, _, counted = done.stdout.strip().rpartition("\n")
    traffic = shared.Traffic.model_validate_json(sent)
    by_handlers, slept, polled = kvm_guest.Outcome.model_validate_json(counted).counts
    if not polled:
        raise RigError("No halt poll succeeded, so none could be cut short.", guest.command_log)
    return {
        "polls_cut_per_upcall": by_handlers / upcalls,
        "all_polls_cut_per_upcall": slept / upcalls,
        "lost_upcalls": traffic.sent - traffic.delivered,
    }


SCENARIO = Scenario(
    name="ovs-halt-poll",
    summary="Halt polls of nested vCPUs that one flow miss cuts short",
    variants=(shared.STOCK, shared.PATCHED),
    pair=("stock", "patched"),
    cases=(
        Case(
            "spaced",
            {
                "handlers": 72,
                "cpus": 4,
                "misses": 40,
                "gap_ms": 200,
                "free_cpus": 0,
                "confined": False,
            },
        ),
        Case("free-cores", {"free_cpus": 2}),
        Case("confined", {"free_cpus": 2, "confined": True}),
    ),
    metrics={
        "polls_cut_per_upcall": Metric("ratio", "lower"),
        "all_polls_cut_per_upcall": Metric("ratio", "lower"),
        "lost_upcalls": Metric("packets", "lower"),
    },
    machine=machine,
    measure=measure,
    allowed={
        "handlers": range(1, 1025),
        "cpus": range(2, 33),
        "misses": range(1, 501),
        "gap_ms": range(50, 501),
    },
    supporting=True,
    skip=kvm_guest.needs(),
)
