"""Do no harm: after each of many random steps, a user sees what stock Open vSwitch would show."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from virtfix.builds.rig import Recipe
from virtfix.core import progress
from virtfix.measure.scenario import Case, Metric, Scenario, Trial, Variant
from virtfix.patching import recognise
from virtfix.sources import bases, tree
from virtfix.vm import qemu
from virtfix.vm.guest import Guest
from virtfix.vm.machine import Machine
from virtfix.workloads.ovs import guest as ovs_guest
from virtfix.workloads.ovs.differential import observer, planted, script, steps, triage
from virtfix.workloads.ovs.differential.pair import Outcome, Pair
from virtfix.workloads.ovs.differential.triage import Finding, Kind

_LINUX, _OVS = Recipe("linux-5.10"), Recipe("ovs-3.5")
_MEMORY_MIB = 512


def _stock(trial: Trial, recipe: Recipe) -> Recipe:
    """A tree may hold patches already, so its oracle is Debian's source of the same series."""
    stock = replace(recipe, fixes=(), without=(), fixtures=())
    if recipe.component != "ovs" or not recipe.tree or trial.params["oracle"] == "tree":
        return stock
    version = recognise.version("ovs", tree.reader(recipe.tree)) or ""
    for base in bases.all_bases().values():
        if base.component == "ovs" and version.startswith(f"{base.series}."):
            return Recipe(base.name)
    return stock


def oracle_of(trial: Trial) -> Trial:
    recipes = tuple(_stock(trial, recipe) for recipe in trial.variant.recipes)
    variant = replace(trial.variant, recipes=recipes)
    return Trial(trial.rig, variant, trial.params, trial.out / "oracle")


def _host(trial: Trial) -> Machine:
    machine = Machine(trial.kernel(), cpus=trial.integer("cpus"), memory_mib=_MEMORY_MIB)
    return observer.install(trial.rig, machine, trial.ovs())


def _machine(trial: Trial) -> Machine:
    oracle = oracle_of(trial)
    _host(oracle)
    trial.builds.update({f"oracle's {name}": build for name, build in oracle.builds.items()})
    return _host(trial)


@contextmanager
def paired(trial: Trial, guest: Guest) -> Iterator[Pair]:
    """The trial's guest, beside a second one that runs stock."""
    oracle = oracle_of(trial)
    with ExitStack() as held:
        # Left last, so that a thread which waits for a guest ends with it.
        threads = held.enter_context(ThreadPoolExecutor(1))
        second = held.enter_context(qemu.boot(trial.rig, _host(oracle), oracle.out))
        stock = held.enter_context(observer.attach(second, oracle.ovs()))
        yield Pair(stock, held.enter_context(observer.attach(guest, trial.ovs())), threads)


def _keep(
    trial: Trial, pair: Pair, number: int, episode: list[steps.Step], seen: Outcome
) -> Finding:
    """Look into a difference, and leave its script and both sides' logs in the results."""
    for name, host in (("stock", pair.stock), ("subject", pair.subject)):
        log = trial.out / f"episode-{number}-{name}.log"
        log.write_text(host.observer.read(ovs_guest.LOG))
    with progress.step(f"Episode {number}: replaying {seen.differences[0].key}"):
        finding = triage.investigate(pair.play, episode, seen, trial.integer("patience_s"))
    path = trial.out / f"{finding.kind}-{number}.sh"
    stock, subject = (str(each.variant.recipe("ovs")) for each in (oracle_of(trial), trial))
    path.write_text(script.render(finding, stock, subject))
    path.chmod(0o755)
    progress.say(f"  {finding.kind}: {finding.differences[0]}\n  Script: {path}")
    return finding


def _measure(trial: Trial, guest: Guest) -> dict[str, float]:
    patience_s, left = trial.integer("patience_s"), trial.integer("steps")
    kinds: Counter[Kind] = Counter()
    outcomes = []
    with paired(trial, guest) as pair, (trial.out / "steps.txt").open("w", buffering=1) as report:
        missed = planted.missed(pair, patience_s)
        print("Planted faults that were missed:", ", ".join(missed) or "none", file=report)
        number = trial.integer("first_episode")
        while left and kinds[Kind.DIFFERENCE] < trial.integer("max_differences"):
            episode = steps.episode(trial.integer("seed"), number, min(left, steps.EPISODE_STEPS))
            if trial.params["many_routes"]:
                episode = [steps.MANY_ROUTES, *episode][: min(left, steps.EPISODE_STEPS + 1)]
            outcomes.append(outcome := pair.play(episode, patience_s))
            print(f"\nEpisode {number}", *outcome.log, sep="\n", file=report)
            if outcome.differences:
                kinds[kind := _keep(trial, pair, number, episode, outcome).kind] += 1
                print(f"    found to be: {kind}", file=report)
            left, number = left - outcome.taken, number + 1
    return {
        "differences": kinds[Kind.DIFFERENCE],
        "races": kinds[Kind.RACE],
        "unrepeated": kinds[Kind.UNREPEATED],
        "intended": sum(outcome.intended.total() for outcome in outcomes),
        "steps": sum(outcome.taken for outcome in outcomes),
        "planted_seen_percent": 100 * (1 - len(missed) / len(planted.FAULTS)),
        "slowest_agreement_s": max(outcome.slowest_s for outcome in outcomes),
    }


SCENARIO = Scenario(
    name="ovs-differential",
    summary="Everything that a user sees of OVS against stock, after each of many random steps",
    variants=(
        Variant("stock", "Unpatched OVS against itself", (_LINUX, _OVS)),
        Variant(
            "patched",
            "Patched OVS and datapath module against stock",
            (_LINUX.cured("ovs-upcall"), _OVS.cured("ovs-upcall", "ovs-boot-storm")),
        ),
    ),
    pair=("stock", "patched"),
    cases=(
        Case(
            "random",
            {
                "seed": 1,
                "steps": 200,
                "first_episode": 0,
                "max_differences": 1,
                "patience_s": 15,
                "cpus": 1,
                "oracle": "base",
                "many_routes": False,
            },
        ),
    ),
    metrics={
        "differences": Metric("episodes", "lower"),
        "races": Metric("episodes", "lower"),
        "unrepeated": Metric("episodes", "lower"),
        "intended": Metric("steps", "lower"),
        "steps": Metric("steps", "higher"),
        "planted_seen_percent": Metric("%", "higher"),
        "slowest_agreement_s": Metric("s", "lower", "time"),
    },
    machine=_machine,
    measure=_measure,
    allowed={
        "steps": range(1, 1_000_001),
        "max_differences": range(1, 1001),
        "patience_s": range(3, 601),
        "cpus": range(1, 9),
        "oracle": ("base", "tree"),
    },
)
