from virtfix.audit import sources
from virtfix.audit.host import Host
from virtfix.audit.rule import TALK, Rule, Verdict, affected, likely, not_intel, ok, unknown


def _judge(host: Host) -> Verdict:
    if verdict := not_intel(host):
        return verdict
    if (limit := host.parameter("spec_ctrl_max_writes")) and limit.on:
        return ok("kvm_intel keeps intercepting SPEC_CTRL for eIBRS guests.", limit.line)
    mitigation, flag = host.report.line(sources.SPECTRE_V2), host.flag("ibrs_enhanced")
    guests = host.kvm_domains
    if mitigation and "Enhanced" in mitigation.text:
        reason = "With enhanced IBRS a guest writes SPEC_CTRL once, and KVM reads it on every exit."
        if not host.intel:
            return likely(reason, mitigation, guests=guests, collect=[sources.CPUINFO])
        return affected(reason, mitigation, limit and limit.line, guests=guests)
    if flag and flag.on:
        reason = "The CPU has enhanced IBRS, which guests may use whatever the host does."
        return likely(reason, flag.line, mitigation, guests=guests)
    if mitigation and (flag or mitigation.text.startswith("Mitigation")):
        return ok("The CPU has no enhanced IBRS.", mitigation)
    reason = "It is not known whether the CPU has enhanced IBRS."
    return unknown(reason, collect=[sources.SPECTRE_V2, sources.CPUINFO])


RULE = Rule(
    id="eibrs-intercept",
    title="SPEC_CTRL is read on every exit",
    judge=_judge,
    cost="40–50% of vmx_vcpu_run's own time, on Ice Lake.",
    source=TALK,
    remedy="No setting cures it. `virtfix apply kvm TREE --only eibrs-intercept` keeps the MSR "
    "intercepted, except for a guest that keeps writing it.",
    flat_tops=("vmx_vcpu_run", "vmx_spec_ctrl_restore_host"),
)
