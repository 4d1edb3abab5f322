import json
import textwrap
from typing import Any

import click

from virtfix.vioscsi import advice
from virtfix.vioscsi.limits import POLICIES, Device, Settings, compute


class _Number(click.IntRange):
    """Device values are often quoted in hexadecimal, as in 0xFFFF."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if isinstance(value, str) and value.strip().lower().startswith("0x"):
            try:
                value = int(value, 16)
            except ValueError:
                self.fail(f"{value!r} is not a hexadecimal number.", param, ctx)
        return super().convert(value, param, ctx)


_UINT32 = _Number(0, 0xFFFFFFFF)


@click.command()
@click.option(
    "--queue-size",
    type=_Number(1, 32768),
    metavar="N",
    required=True,
    help="Entries in a request queue: QEMU's virtqueue_size.",
)
@click.option("--seg-max", type=_UINT32, metavar="N", required=True, help="The device's seg_max.")
@click.option(
    "--max-sectors",
    type=_UINT32,
    metavar="N",
    required=True,
    help="The device's max_sectors, in 512-byte sectors.",
)
@click.option("--no-indirect", is_flag=True, help="The device has no indirect descriptors.")
@click.option(
    "--max-buf-elements",
    type=_Number(1, 0xFFFFFFFF),
    metavar="N",
    help="The negotiated limit on one buffer's elements (a provisional feature).",
)
@click.option(
    "--physical-breaks", type=_UINT32, metavar="N", help="PhysicalBreaks in the guest's registry."
)
@click.option("--long-chains", is_flag=True, help="AllowLongChains is set in the guest's registry.")
@click.option("--dump", is_flag=True, help="The driver is writing a crash dump.")
@click.option(
    "--policy",
    type=click.Choice(list(POLICIES), case_sensitive=False),
    default="patched",
    show_default=True,
    help="The patched driver, or a model of an upstream release.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    queue_size: int,
    seg_max: int,
    max_sectors: int,
    no_indirect: bool,
    max_buf_elements: int | None,
    physical_breaks: int | None,
    long_chains: bool,
    dump: bool,
    policy: str,
    as_json: bool,
) -> None:
    """Show what transfer size vioscsi will use on a device.

    \b
    QEMU's virtio-scsi-pci, as it is by default:
      virtfix limits --queue-size 256 --seg-max 254 --max-sectors 65535
    """
    if policy != "patched" and (long_chains or max_buf_elements):
        option = "--long-chains" if long_chains else "--max-buf-elements"
        raise click.UsageError(f"{policy} has no {option}. Leave it out, or use --policy patched.")
    device = Device(queue_size, seg_max, max_sectors, not no_indirect, max_buf_elements or 0)
    settings = Settings(dump, physical_breaks, long_chains)
    limits = compute(device, settings, policy)
    warnings = list(advice.warnings(device, settings, policy, limits))

    if as_json:
        answer = {
            "format": 1,
            "policy": policy,
            "max_transfer_length": limits.max_transfer_length,
            "physical_breaks": limits.physical_breaks,
            "max_descriptors": limits.max_descriptors,
            "queue_depth": limits.queue_depth,
            "bound_by": [str(bound.name).lower() for bound in limits.bound_by],
            "warnings": warnings,
        }
        click.echo(json.dumps(answer, indent=2))
        return

    length = limits.max_transfer_length
    causes = (advice.cause(bound, device, settings) for bound in limits.bound_by)
    rows = {
        "Policy": [policy if policy == "patched" else f"{policy}, a model of upstream's limits"],
        "Largest transfer": [f"{advice.size(length)} ({length} bytes)"],
        "Physical breaks": [str(limits.physical_breaks)],
        "Longest chain": [f"{limits.max_descriptors} descriptors, headers included"],
        "Queue depth": [str(limits.queue_depth)],
        "Bound by": ["; ".join(causes)],
        "To lift it": list(advice.remedies(limits.bound_by, device)),
        "Warning": warnings,
    }
    for label, paragraphs in rows.items():
        lines = [
            line for text in paragraphs for line in textwrap.wrap(text, 80, break_on_hyphens=False)
        ]
        for index, line in enumerate(lines):
            click.echo(f"{'' if index else label:18}{line}")
