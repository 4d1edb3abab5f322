import re
from functools import partial

from virtfix.audit import cpumodels, sources
from virtfix.audit.domain import Domain, Part
from virtfix.audit.host import Host
from virtfix.audit.lines import Line
from virtfix.audit.rule import (
    TALK,
    Rule,
    Verdict,
    likely,
    not_a_host,
    ok,
    over_guests,
    unknown,
    unread,
)

_XCR0_BITS = {"mpx": 0x18, "pku": 0x200}


def _host_features(host: Host) -> tuple[list[str], Line] | None:
    logged = host.boot_line("Enabled xstate features")
    if logged and (mask := re.search(r"features 0x([0-9a-f]{1,16})", logged.text)):
        return [name for name, bits in _XCR0_BITS.items() if int(mask[1], 16) & bits], logged
    if xsave := host.flag("xsave"):
        return [name for name in _XCR0_BITS if name in xsave.line.text.split()], xsave.line
    return None


def _judge_guest(features: list[str], shown: Line, host: Host, guest: Domain) -> Verdict:
    if verdict := unread(guest, Part.CPU):
        return verdict
    if cpumodels.lacks(guest, "xsave"):
        return ok("A guest without XSAVE has no XCR0 to switch to.", guest.cpu_line)
    switches = {name: cpumodels.feature(guest, name) for name in features}
    hidden = {name: switch.line for name, switch in switches.items() if switch and not switch.on}
    if hidden:
        names = " and ".join(hidden).upper()
        reason = f"The host's XCR0 has {names}, which the guest's CPU hides."
        return likely(reason, shown, *hidden.values(), guests=[guest])
    if guest.cpu_model != "host" and not all(switches.values()):
        reason = f"The features of the CPU model {guest.cpu_model} are not known."
        return unknown(reason, guest.cpu_line, guests=[guest], collect=[_IN_GUEST])
    return ok("Guests are offered all that the host's XCR0 has of MPX and PKU.", guest.cpu_line)


_IN_GUEST = "dmesg | grep 'xstate features'  # in the guest"


def _judge(host: Host) -> Verdict:
    if verdict := not_a_host(host):
        return verdict
    if not (found := _host_features(host)):
        return unknown("The host's XCR0 is not known.", collect=[sources.BOOT_LOG])
    features, shown = found
    if not features:
        return ok("The host's XCR0 has neither MPX nor PKU.", shown)
    if not host.kvm_domains:
        names = " and ".join(features).upper()
        return likely(f"The host's XCR0 has {names}, which guests often lack.", shown)
    return over_guests(host, host.kvm_domains, partial(_judge_guest, features, shown))


RULE = Rule(
    id="xcr0-mismatch",
    title="XCR0 is switched on every entry and exit",
    judge=_judge,
    cost="About 1%, on Ice Lake.",
    source=TALK,
    remedy="Expose them to the guests, with +mpx,+pku on the CPU, if every host that they may "
    "migrate to has them. Or take them out of the host's XCR0. On 5.10, boot "
    "with clearcpuid=302,515; nopku is not enough. From 6.12, boot with nopku and nompx, which "
    "`virtfix apply kvm TREE --only xcr0-nompx` adds.",
    security="Without PKU, the host and its guests lose memory protection keys, and with them "
    "execute-only mappings.",
    symbols=("kvm_load_guest_xsave_state", "kvm_load_host_xsave_state", "kvm_load_xfeatures"),
)
