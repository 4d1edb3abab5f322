import sys
from pathlib import Path

import click

from virtfix import options, output, progress, table
from virtfix.regression import merge


@click.command("merge")
@click.argument(
    "parts",
    metavar="RESULTS...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, path_type=Path),
)
@options.out
def command(parts: tuple[Path, ...], out: Path | None) -> None:
    """Join the results of shards into one, with its report, and judge them as one job."""
    with output.claim(out) as folder:
        merged = merge.merge(parts, folder)
        output.publish(merged, folder)
    for scenario in merged.scenarios:
        table.show_result(scenario, merged.fingerprint.accel)
    progress.say(f"Results and report.html are in {folder}")
    sys.exit(int(merged.status))
