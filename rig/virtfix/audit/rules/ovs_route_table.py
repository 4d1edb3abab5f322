from virtfix.audit import sources
from virtfix.audit.host import Host
from virtfix.audit.routes import Routes
from virtfix.audit.rule import Rule, Verdict, affected, likely, ok, unknown

#: Counters that only our patches have.
_CURES = ("route_table_on_demand",)
#: From here on a dump takes a good part of a second.
_MANY_ROUTES = 10_000
#: It came with upstream's change to leave out the tables that Open vSwitch does not use.
_SKIPS_OTHER_TABLES = "route_table_dump"


def _counts(host: Host) -> tuple[list[Routes], bool]:
    """What each source says, and whether they cover both IPv4 and IPv6."""
    report = host.report
    lists = [(place.rank, routes) for place, routes in report.places(sources.ROUTE_LISTS) if routes]
    ipv4, ipv6 = (
        [routes for routes in report.files(source) if routes]
        for source in (sources.IPV4_ROUTES, sources.IPV6_ROUTES)
    )
    if any(rank % 2 for rank, _ in lists):
        ipv6 = []  # A list tells the tables apart, which the counter does not.
    no_ipv6 = (option := host.option("ipv6.disable")) and option[0] == "1"
    return [*(routes for _, routes in lists), *ipv4, *ipv6], bool(
        lists or (ipv4 and (ipv6 or no_ipv6))
    )


def _judge(host: Host) -> Verdict:
    report, (counts, complete) = host.report, _counts(host)
    if host.no_ovs_datapath:
        return ok("Open vSwitch is not running.", host.no_ovs_datapath)
    for counter in _CURES:
        if cure := report.line(sources.OVS_COVERAGE, counter):
            return ok("ovs-vswitchd keeps only the routes that it looks up.", cure)
    largest = max(counts, key=lambda routes: routes.total, default=None)
    if not largest or largest.total < _MANY_ROUTES:
        if largest and complete:
            return ok(f"The host has fewer than {_MANY_ROUTES:,} routes.", largest.line)
        missing = [sources.IPV4_ROUTES, sources.IPV6_ROUTES]
        return unknown("The number of routes is not known.", collect=missing)
    counters = report.lines(sources.OVS_COVERAGE)
    if not (host.ovs or counters or any(p and p.vswitchd for p in report.files(sources.PROCESSES))):
        reason = "The routing table is large, but it is not known whether Open vSwitch runs."
        return unknown(reason, largest.line, collect=[sources.PROCESSES, sources.OVS_COVERAGE])
    return _judge_large(host, [routes for routes in counts if routes.total >= _MANY_ROUTES])


def _judge_large(host: Host, counts: list[Routes]) -> Verdict:
    report, ovs = host.report, host.ovs
    counters = report.lines(sources.OVS_COVERAGE)
    missing = [] if counters else [sources.OVS_COVERAGE]
    routes = max(counts, key=lambda each: (each.standard or 0) >= _MANY_ROUTES)
    reason = "Each change of a route makes ovs-vswitchd read all {:,} again."
    if routes.standard and routes.standard >= _MANY_ROUTES:
        give = affected if counters else likely
        return give(reason.format(routes.standard), routes.line, ovs and ovs.line, collect=missing)
    skips = report.line(sources.OVS_COVERAGE, _SKIPS_OTHER_TABLES)
    skips = skips or (ovs.line if ovs and not ovs.before(3, 5) else None)
    if skips and all(each.standard is not None for each in counts):
        return ok("The many routes are in a table that this release skips.", routes.line, skips)
    listing = ["ip -6 route show table all > REPORT/ip-6-route"] if skips else []
    return likely(reason.format(routes.total), routes.line, collect=[*missing, *listing])


RULE = Rule(
    id="ovs-route-table",
    title="Open vSwitch reads a large routing table again and again",
    judge=_judge,
    cost="With a full BGP table, ovs-vswitchd stayed at 100% of a CPU for 12 hours, and each turn "
    "of its main loop took 1.4 s.",
    source="https://github.com/openvswitch/ovs-issues/issues/185",
    remedy="With the kernel datapath, `virtfix apply ovs TREE --only partial-routes` cures it. "
    "Or have the routing daemon fill a table other than main, and use Open vSwitch 3.5, which "
    "skips other tables. Releases that follow policy rules, such as 4.0, still read a table that a "
    "rule names, and a tunnel whose only route is in a skipped table shows as down. "
    "--disable-system-route does not help.",
    symbols=("route_table_reset", "route_table_dump_one_table"),
)
