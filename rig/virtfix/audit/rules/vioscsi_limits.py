from virtfix.audit.domain import OFF, Controller, Domain
from virtfix.audit.host import Host
from virtfix.audit.rule import TALK, Rule, Verdict, likely, ok, over_guests, unknown, worst

#: Upstream's driver from build 221: 2 MiB that start inside a page, and two headers.
_PAGES, _EXTRA_DESCRIPTORS = 512, 3
_SECTORS_PER_PAGE = 8
_VHOST_SEG_MAX = 126


def _misfit(controller: Controller) -> str | None:
    ring = controller.number("virtqueue-size") or (128 if controller.vhost else 256)
    seg_max = _VHOST_SEG_MAX if controller.vhost else ring - 2
    sectors = controller.number("max-sectors") or 0xFFFF
    pages = min(_PAGES, sectors // _SECTORS_PER_PAGE)
    if controller.properties.get("indirect-desc") in OFF:
        return "Without indirect descriptors vioscsi sends at most 128 KiB, at a low queue depth."
    if pages == 0:
        return "max_sectors is below one page, which makes vioscsi's transfer length 0."
    if pages + _EXTRA_DESCRIPTORS <= min(ring, seg_max + 2):
        return None
    return (
        f"vioscsi sends chains of up to {pages + _EXTRA_DESCRIPTORS} descriptors to a ring of "
        f"{ring} with seg_max {seg_max}, or only 256 KiB at a time in old builds: see `virtfix "
        f"limits --queue-size {ring} --seg-max {seg_max} --max-sectors {sectors}`."
    )


def _judge_controller(guest: Domain, controller: Controller) -> Verdict:
    windows = guest.runs_windows
    if windows and not windows.on:
        return ok("The guest does not run Windows.", windows.line)
    if not (misfit := _misfit(controller)):
        return ok("The controller takes the longest chain that vioscsi sends.", controller.line)
    if not windows:
        reason = "The controller does not suit vioscsi, but the guest may not run Windows."
        missing = ["virsh guestinfo GUEST --os"]
        return unknown(reason, controller.line, guests=[guest], collect=missing)
    version = r"(Get-Item C:\Windows\System32\drivers\vioscsi.sys).VersionInfo  # in the guest"
    return likely(misfit, controller.line, windows.line, guests=[guest], collect=[version])


def _judge_guest(host: Host, guest: Domain) -> Verdict:
    return worst(*(_judge_controller(guest, controller) for controller in guest.controllers))


RULE = Rule(
    id="vioscsi-limits",
    title="Windows' vioscsi ignores the controller's limits",
    judge=lambda host: over_guests(host, [g for g in host.domains if g.controllers], _judge_guest),
    cost="Small transfers kept database backups below 100GbE line rate. The driver that reached "
    "it sends chains longer than the ring, which broke a back end.",
    source=TALK,
    remedy="Set virtqueue_size=1024 on QEMU's own controller, and use virtio-win from build 221. "
    "For vhost back ends, whose seg_max is fixed, `virtfix apply virtio-win TREE`.",
)
