from pathlib import Path

import click

from virtfix import plan, progress, stack, table, tree, usertree
from virtfix.errors import Conflict, InputError


@click.command("apply")
@click.argument("stack_name", metavar="STACK")
@click.argument(
    "root", metavar="TREE", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--only", multiple=True, metavar="FIX", help="Apply only this fix, and what it needs."
)
@click.option(
    "--with", "extra", multiple=True, metavar="FIX", help="Add a fix that is off by default."
)
@click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
def command(
    stack_name: str, root: Path, only: tuple[str, ...], extra: tuple[str, ...], dry_run: bool
) -> None:
    """Patch your own tree, all or nothing.

    The series is picked by the tree's content. In a git checkout, each patch becomes a commit.
    """
    chosen = stack.named(stack_name)
    fixes = plan.select(chosen.fixes, only, extra)
    read = tree.reader(root)
    if not any(series.fits(read) for series in chosen.series):
        files = sorted({series.markers[0].file for series in chosen.series})
        raise InputError(
            f"No series of {chosen.name} fits {root}. "
            f"Give the top of a source tree that has {' or '.join(files)}."
        )
    usertree.refuse_uncommitted(root)
    steps: list[plan.Step] = []
    rows = []
    for series in chosen.series:
        if not series.fits(read):
            rows.append((series.name, "", "not applicable"))
            continue
        try:
            planned = plan.for_tree(series, tree.overlay(read, plan.merged(steps)), fixes)
        except Conflict as conflict:
            raise Conflict(
                f"{conflict}\nNothing was changed. Choose other fixes with --only, "
                "or adapt the patch with `virtfix patch import`."
            ) from None
        steps += planned
        rows += [(f"{series.name}/{s.patch.name}", s.patch.fix, _word(s, dry_run)) for s in planned]
    if not dry_run:
        usertree.write(root, steps)
    table.show(("patch", "fix", "state"), rows)
    for name in dict.fromkeys(step.patch.fix for step in steps if step.changes):
        if warning := chosen.fixes[name].warning:
            progress.warn(warning)


def _word(step: plan.Step, dry_run: bool) -> str:
    return {
        plan.State.APPLIES: "would apply" if dry_run else "applied",
        plan.State.PRESENT: "already there",
        plan.State.NOT_APPLICABLE: "not applicable",
    }[step.state]
