import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import click

from virtfix import junit, options, output, progress, runner, scenario, table
from virtfix.results import Results
from virtfix.rig import Rig
from virtfix.selection import Selection


@click.command("prove")
@click.argument("names", metavar="[SCENARIO]...", nargs=-1)
@options.with_selection
@click.option("--boots", type=click.IntRange(1, 1000), default=1, help="Samples of each variant.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where results and logs go. Default: a new folder under results/.",
)
@options.accel
@options.with_rig
def command(
    rig: Rig, names: tuple[str, ...], selection: Selection, boots: int, out: Path | None
) -> None:
    """Download, patch, build, boot, measure and judge.

    A named scenario runs all its variants and cases. With no name, each main scenario runs its
    headline pair in its headline case.
    """
    chosen = list(
        {each.name: each for each in map(scenario.named, names or scenario.names())}.values()
    )
    if not names:
        chosen = [each for each in chosen if not each.supporting]
        selection = replace(selection, headline=True)
    for each in chosen:
        # A mistake in the options shows before the first build, not after an hour.
        selection.variants_of(each)
        selection.cases_of(each)
    started = datetime.now(UTC).isoformat(timespec="seconds")
    results = Results(command=["virtfix", *sys.argv[1:]], started=started, accel=rig.accel)
    with output.claim(out) as folder:
        for each in chosen:
            result = runner.prove(rig, each, selection, folder, boots)
            results.scenarios.append(result)
            results.bases = runner.bases_used(rig)
            results.write(folder)
            junit.write(results, folder)
            table.show_result(result, rig.accel)
    progress.say(f"Results and logs are in {folder}")
    sys.exit(int(results.status))
