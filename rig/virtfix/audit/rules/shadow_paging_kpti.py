from virtfix.audit import sources
from virtfix.audit.host import Host
from virtfix.audit.rule import Rule, Verdict, affected, likely, not_a_host, ok, unknown


def _judge(host: Host) -> Verdict:
    if verdict := not_a_host(host):
        return verdict
    guests, kernel = host.kvm_domains, host.kernel
    if not (nested := host.parameter("ept", "npt")):
        missing = [sources.KVM_PARAMETERS]
        vmx, ept = host.flag("vmx"), host.flag("ept")
        if vmx and ept and vmx.on and not ept.on:
            return likely("The CPU shows no EPT.", ept.line, guests=guests, collect=missing)
        return unknown("It is not known whether KVM uses EPT or NPT.", collect=missing)
    if nested.on:
        return ok("KVM uses two-dimensional paging.", nested.line)
    if kernel and not kernel.before(4, 19):
        reason = (
            "KVM uses shadow paging. This kernel caches roots, but a guest with isolation still "
            "exits twice in each system call."
        )
        return likely(reason, nested.line, kernel.line, guests=guests)
    reason = "KVM uses shadow paging, so each CR3 switch exits and syncs the shadow tables."
    return affected(reason, nested.line, kernel and kernel.line, guests=guests)


RULE = Rule(
    id="shadow-paging-kpti",
    title="Shadow paging makes a guest's page-table isolation expensive",
    judge=_judge,
    cost="A build in a guest took 48 s, not 25 s.",
    source="https://rhysre.net/debugging-a-slow-vm-on-a-2007-era-xeon.html",
    remedy="Load kvm_intel with ept=1, or kvm_amd with npt=1. Where the CPU has neither, use a "
    "host kernel from 4.19.",
    security="None. Do not turn the guests' isolation off in its place.",
    symbols=("kvm_mmu_sync_roots",),
)
