"""The rig's settings, and the way from a recipe to the source tree that it describes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from virtfix.core.cache import Cache, default_directory
from virtfix.core.paths import ROOT
from virtfix.errors import Conflict, InputError, RigError
from virtfix.patching import diff, plan, stack
from virtfix.sources import bases, tree
from virtfix.sources.apt import Archive


@dataclass(frozen=True)
class Recipe:
    """What to build: a base, or a user's tree in its place, and what to apply to it."""

    base: str
    fixes: tuple[str, ...] = ()
    #: Patches of those fixes to leave out, by the start of their file names.
    without: tuple[str, ...] = ()
    #: Diffs applied before the fixes, as paths from the project's top. They are not shipped.
    fixtures: tuple[str, ...] = ()
    #: Kernel modules to rebuild besides those that the fixes name, as paths without .ko.
    modules: tuple[str, ...] = ()
    #: Build the whole kernel with the rig's small configuration, in place of Debian's image.
    from_source: bool = False
    #: A point of reference, which --base and --tree leave alone.
    reference: bool = False
    tree: Path | None = None

    @property
    def component(self) -> str:
        return bases.named(self.base).component

    def cured(self, *scenarios: str) -> "Recipe":
        """With every fix whose `stack.toml` names one of these scenarios."""
        return replace(self, fixes=stack.fixes_in(self.component, scenarios))

    def __str__(self) -> str:
        extras = (*(Path(fixture).stem for fixture in self.fixtures), *self.fixes)
        whole = " + ".join((str(self.tree or self.base), *extras))
        return " - ".join((whole, *self.without))


@dataclass
class Rig:
    cache: Cache = field(default_factory=lambda: Cache(default_directory()))
    mirror: str | None = None
    offline: bool = False
    strict_pins: bool = False
    accel: str = "tcg"
    #: The bases used so far, for the results to record.
    downloads: dict[str, bases.Download] = field(default_factory=dict, init=False)
    _trees: dict[str | Path, tree.Tree] = field(default_factory=dict, init=False)

    @cached_property
    def archive(self) -> Archive:
        return Archive(self.cache, self.mirror, self.offline)

    @property
    def build_env(self) -> Mapping[str, str]:
        """Lets compilers that are called through ccache share their results."""
        return {
            "CCACHE_DIR": str(self.cache.folder("work") / "ccache"),
            "CCACHE_BASEDIR": str(self.cache.root),
            "CCACHE_NOHASHDIR": "1",
            # On a miss, this saves running the preprocessor twice.
            "CCACHE_DEPEND": "1",
        }

    def download(self, name: str) -> bases.Download:
        if name not in self.downloads:
            pin = bases.pins().get(name)
            if pin is None:
                raise RigError(f"{name} has no pin. Run `virtfix pins --update {name}`.")
            self.downloads[name] = bases.fetch(
                bases.named(name), pin, self.cache, self.archive, self.strict_pins
            )
        return self.downloads[name]

    def source(self, recipe: Recipe) -> tree.Tree:
        """The recipe's tree with its fixtures and fixes. The files on disk stay as they are."""
        origin = recipe.tree or recipe.base
        if origin not in self._trees:
            self._trees[origin] = (
                tree.of_folder(origin)
                if isinstance(origin, Path)
                else tree.of_base(self.download(origin), self.cache)
            )
        source = self._trees[origin]
        for fixture in recipe.fixtures:
            try:
                source = source.changed(diff.load(ROOT / fixture).apply(source.read))
            except Conflict as conflict:
                raise Conflict(f"{fixture} does not apply to {origin}: {conflict}") from None
        return _with_fixes(source, recipe) if recipe.fixes else source


def _with_fixes(source: tree.Tree, recipe: Recipe) -> tree.Tree:
    fixes = plan.select(stack.all_fixes(), only=recipe.fixes)
    for series in stack.all_series().values():
        if series.component != recipe.component:
            continue
        wanted = fixes & {forms[0].fix for forms in series.forms()}
        if not wanted:
            continue
        series = replace(series, without=recipe.without)
        ported = any(patch.base == recipe.base for forms in series.forms() for patch in forms)
        if recipe.tree is None and recipe.base in series.bases:
            steps = plan.for_base(series, source.read, wanted, recipe.base)
        elif (recipe.tree or ported or not series.bases) and series.fits(source.read):
            steps = plan.for_tree(series, source.read, wanted)
        else:
            raise InputError(
                f"{series.name} does not fit {recipe.tree or recipe.base}. "
                f"It is written for {', '.join(series.bases) or 'another kind of tree'}: "
                "choose another --base, --tree or --variant."
            )
        source = source.changed(plan.merged(steps))
    return source
