from virtfix.audit import sources
from virtfix.audit.host import Host
from virtfix.audit.rule import TALK, Rule, Verdict, affected, not_intel, ok, unknown


def _judge(host: Host) -> Verdict:
    if verdict := not_intel(host):
        return verdict
    setting = host.report.line(sources.FREEZE_ON_SMI)
    if setting and setting.text == "1":
        reason = "freeze_on_smi keeps DEBUGCTL non-zero, so KVM restores it after every exit."
        return affected(reason, setting, guests=host.kvm_domains)
    if setting and setting.text == "0":
        return ok("freeze_on_smi is off.", setting)
    reason = "The PMU's freeze_on_smi is missing. sosreports do not collect it."
    return unknown(reason, setting, collect=[sources.FREEZE_ON_SMI])


RULE = Rule(
    id="freeze-on-smi",
    title="DEBUGCTL is restored after every exit",
    judge=_judge,
    cost="30–40% of vmx_vcpu_run's own time, on Ice Lake.",
    source=TALK,
    remedy="Write 0 to /sys/devices/cpu/freeze_on_smi at each boot, or `virtfix apply kvm TREE "
    "--with freeze-on-smi`.",
    security="Performance counters then include System Management Mode, even for a user who may "
    "count only their own processes.",
    flat_tops=("vmx_vcpu_run",),
)
