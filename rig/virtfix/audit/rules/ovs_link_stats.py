from virtfix.audit import sources
from virtfix.audit.host import Host
from virtfix.audit.rule import TALK, Rule, Verdict, likely, ok, unknown

#: Counters that only our patches have.
_CURES = ("rtnl_stats_link_dump", "if_addrs_dump_")


def _judge(host: Host) -> Verdict:
    if host.no_ovs_datapath:
        return ok("Open vSwitch is not running.", host.no_ovs_datapath)
    report, ovs = host.report, host.ovs
    for counter in _CURES:
        if cure := report.line(sources.OVS_COVERAGE, counter):
            return ok("ovs-vswitchd has the ovs stack's statistics patches.", cure)
    counters = report.line(sources.OVS_COVERAGE, "bridge_reconfigure")
    missing = [] if report.lines(sources.OVS_COVERAGE) else [sources.OVS_COVERAGE]
    if not (ovs or counters):
        reason = "It is not known whether Open vSwitch runs, or which."
        return unknown(reason, collect=[*missing, sources.OVS_VERSION, sources.PROCESSES])
    reason = "Each new port makes ovs-vswitchd ask the kernel about every port, up to 4.0 at least."
    if ovs and ovs.before(2, 17, 3):
        reason += " Before 2.17.3 each of those requests also sums statistics that nobody reads."
    if slow_sum := report.line(sources.SYMBOLS, " T snmp_get_cpu_field"):
        reason += " This kernel makes a call for each counter and CPU in those sums."
    return likely(
        reason, ovs and ovs.line, counters, slow_sum, guests=host.domains, collect=missing
    )


RULE = Rule(
    id="ovs-link-stats",
    title="Open vSwitch makes the kernel gather link statistics that nobody reads",
    judge=_judge,
    cost="In a boot storm bridge_run took 11.3% of all samples, and 3.4% once cured.",
    source=TALK,
    remedy="No setting cures it. Open vSwitch 2.17.3 and Linux 5.16 each take a part away; "
    "`virtfix apply ovs TREE` also ends the growth with the square of the ports.",
    symbols=("inet6_fill_link_af", "inet6_fill_ifla6_attrs", "snmp_get_cpu_field"),
)
