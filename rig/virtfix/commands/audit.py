import json
from pathlib import Path

import click

from virtfix.audit import findings, inputs


@click.command()
@click.argument("path", required=False, type=click.Path(path_type=Path, readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_context
def command(context: click.Context, path: Path | None, as_json: bool) -> None:
    """Find the faults that the stacks cure, on a host or in its report.

    PATH is a sosreport (a folder or a tar archive), a libvirt domain's XML, or a file with QEMU's
    command line, such as libvirt's log. Without it, this machine is read. Nothing is changed.

    Exit status: 1 if anything is affected or likely, 3 if nothing could be judged.
    """
    report = inputs.read(path) if path else inputs.live()
    found = findings.of(report)
    if as_json:
        click.echo(json.dumps(findings.as_json(found, report), indent=2))
    else:
        click.echo("\n".join(findings.as_text(found, report)))
    context.exit(findings.status(found))
