from virtfix.audit import sources
from virtfix.audit.host import Host
from virtfix.audit.rule import Rule, Verdict, likely, not_a_host, ok, unknown

#: Our stack's function, and upstream's.
_CURES = ("kvm_mmu_update_cr0_wp", "kvm_mmu_refresh_passthrough_bits")
_WHO = "It matters only to guests that toggle CR0.WP often, as grsecurity's do."


def _judge(host: Host) -> Verdict:
    if verdict := not_a_host(host):
        return verdict
    guests = host.kvm_domains
    if (nested := host.parameter("ept", "npt")) and not nested.on:
        reason = f"With shadow paging every kernel unloads the MMU. {_WHO}"
        return likely(reason, nested.line, guests=guests)
    for symbol in _CURES:
        if cure := host.report.line(sources.SYMBOLS, symbol):
            return ok("KVM has the cure.", cure)
    if not host.kernel:
        return unknown("The host's kernel is not known.", collect=[sources.RELEASE])
    if not host.kernel.before(6, 4):
        return ok("Kernels from 6.4 have the cure.", host.kernel.line)
    seen = host.report.line(sources.SYMBOLS, "kvm_mmu_reset_context")
    reason = f"Kernels before 6.4 unload the MMU, unless the cure was backported. {_WHO}"
    missing = [] if seen else [sources.SYMBOLS]
    return likely(reason, host.kernel.line, guests=guests, collect=missing)


RULE = Rule(
    id="cr0-wp",
    title="Each toggle of a guest's CR0.WP unloads the MMU",
    judge=_judge,
    cost="A benchmark in a grsecurity guest took 8.43 s, and 5.39 s once cured; with the TDP MMU, "
    "9.45 s and 5.63 s.",
    source="Mathias Krause, Linux commit 01b31714bd90",
    remedy="No setting cures it. Use EPT or NPT, with a kernel from 6.4 or with `virtfix apply kvm "
    "TREE --only cr0-wp`.",
    symbols=("kvm_mmu_reset_context",),
)
