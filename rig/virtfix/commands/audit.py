import json
from collections.abc import Iterator, Sequence
from datetime import date
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from virtfix.core import progress
from virtfix.errors import InputError

if TYPE_CHECKING:
    from virtfix.audit.discovery import Unread
    from virtfix.audit.fleet import Fleet
    from virtfix.audit.report import Report

_FILE = click.Path(dir_okay=False, path_type=Path, readable=False)
_SHOWN_CAUSES = 3
_PROGRESS_EVERY_HOSTS = 100


@click.command()
@click.argument(
    "paths", metavar="[PATH]...", nargs=-1, type=click.Path(path_type=Path, readable=False)
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--html", type=_FILE, help="Also write one page that works offline.")
@click.option("--csv", type=_FILE, help="Also write a row for each host and rule.")
@click.option("--prometheus", type=_FILE, help="Also write metrics, as a text file.")
@click.option("--waivers", type=_FILE, help="A TOML file of findings that are accepted.")
@click.option("--fleet", "as_fleet", is_flag=True, help="Print a fleet's form even for one host.")
@click.option("--one-host", is_flag=True, help="Take all the PATHs as evidence on one host.")
@click.option("--collector", is_flag=True, help="Print a script that collects a host's report.")
@click.option(
    "--drop-in", is_flag=True, help="Print a systemd drop-in that keeps OVS off pinned vCPUs."
)
@click.pass_context
def command(
    context: click.Context,
    paths: Sequence[Path],
    as_json: bool,
    html: Path | None,
    csv: Path | None,
    prometheus: Path | None,
    waivers: Path | None,
    as_fleet: bool,
    one_host: bool,
    collector: bool,
    drop_in: bool = False,
) -> None:
    """Find the faults that the stacks cure, on a host or in the reports of many.

    A PATH is a host's report (sosreport, supportconfig, pvereport, must-gather, or the collector's
    output), a folder of reports, or a guest's definition: libvirt's XML or log, a Proxmox
    configuration, a KubeVirt manifest, or any text with QEMU's command line. Each report is a
    host, and so are the single files of one folder together. Without a PATH, this machine is read.
    Nothing is changed.

    Exit status: 1 if anything is affected or likely, and not waived; otherwise 3 if a report could
    not be read or nothing could be judged of a host.
    """
    if collector:
        if any(value for name, value in context.params.items() if name != "collector"):
            raise click.UsageError("--collector only prints a script. Give it alone.")
        click.echo(resources.files("virtfix.audit").joinpath("collector.sh").read_text(), nl=False)
        return
    if drop_in:
        if as_json or as_fleet or html or csv or prometheus or waivers:
            raise click.UsageError("--drop-in only prints a file for systemd. Give it only PATHs.")
        click.echo(_drop_in(paths, one_host), nl=False)
        return
    from virtfix.audit import findings, fleet

    outputs = {"html": html, "csv": csv, "prometheus": prometheus}
    _refuse_overwriting([*filter(None, outputs.values())], [*paths, *filter(None, [waivers])])
    audited = _audit(paths, one_host, waivers)
    if alone := None if as_fleet else audited.alone():
        if as_json:
            click.echo(json.dumps(findings.as_json(alone.findings, alone.report), indent=2))
        else:
            click.echo("\n".join(findings.as_text(alone.findings, alone.report)))
    elif as_json:
        for piece in fleet.as_json(audited):
            click.echo(piece, nl=False)
    else:
        click.echo("\n".join(fleet.as_text(audited)))
    for kind, path in outputs.items():
        if path:
            from virtfix.audit import exports

            exports.write(path, exports.WRITERS[kind], audited)
            progress.say(f"Wrote {path}")
    context.exit(findings.status(alone.findings) if alone else audited.status)


def _drop_in(paths: Sequence[Path], one_host: bool) -> str:
    from virtfix.audit import affinity
    from virtfix.audit.host import Host
    from virtfix.audit.report import Report

    found = list(islice(_reports(paths, one_host), 2))
    if len(found) != 1:
        raise InputError("A drop-in fits only one host. Give just that host's report.")
    if not isinstance(found[0], Report):
        raise InputError(found[0].reason)
    return affinity.drop_in(Host(found[0]))


def _refuse_overwriting(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        if path.resolve() in taken:
            raise InputError(f"{path} is given twice, and would be overwritten. Give another path.")
        taken.add(path.resolve())


def _audit(paths: Sequence[Path], one_host: bool, waiver_file: Path | None) -> "Fleet":
    from virtfix.audit import fleet

    waivers = None
    if waiver_file:
        from virtfix.audit.waivers import Waivers

        waivers = Waivers(waiver_file, date.today())
    audited = fleet.audit(_reports(paths, one_host), waivers.apply if waivers else None)
    if not audited.hosts:
        causes = [each.reason for each in audited.lost or audited.unread]
        rest = [f"So it is with {len(causes) - _SHOWN_CAUSES} more."] * (
            len(causes) > _SHOWN_CAUSES
        )
        nothing = f"{paths[0]} holds no file that the audit reads. Give a host's report."
        raise InputError("\n".join([*causes[:_SHOWN_CAUSES], *rest]) or nothing)
    for warning in waivers.warnings() if waivers else ():
        progress.warn(warning)
    return audited


def _reports(paths: Sequence[Path], one_host: bool) -> Iterator["Report | Unread"]:
    from virtfix.audit import discovery, inputs

    if not paths:
        yield inputs.live()
    elif one_host:
        yield from discovery.one_host(paths)
    else:
        for count, found in enumerate(discovery.hosts(paths), 1):
            if count % _PROGRESS_EVERY_HOSTS == 0:
                progress.say(f"Read {count} reports")
            yield found
