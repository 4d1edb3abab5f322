"""Draws episodes: short sequences of shell commands, each from an empty host.

An episode has few interfaces and takes its steps from few features, so that the same things meet
often. A command may fail, as long as it fails alike on both sides. So the picture of the host that
is kept here only needs to be roughly right, and any part of an episode is an episode too.
"""

import random
from dataclasses import dataclass

from virtfix.workloads.ovs.differential import actions
from virtfix.workloads.ovs.differential.actions import Needs
from virtfix.workloads.ovs.differential.world import World

EPISODE_STEPS = 40
_FAULT_SHARE = 0.08


@dataclass(frozen=True)
class Step:
    """The two sides are compared after each step, and not within one."""

    commands: tuple[str, ...]
    #: What begins a fault that lasts while the commands run, and what ends it.
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()

    @property
    def lines(self) -> tuple[str, ...]:
        return (*self.before, *self.commands, *self.after)

    def __str__(self) -> str:
        return "; ".join(self.lines)


#: Longer than the five seconds in which Open vSwitch refreshes its counters.
REST = Step(("sleep 6",))
MANY_ROUTES = Step(("many_routes",))
#: Work that was put off shows after a rest, or at the next change of the database.
ENDING = (REST, Step((actions.UNRELATED_SETTING,)), Step((actions.UNRELATED_EVENT,)))


@dataclass(frozen=True)
class _Fault:
    weight: int
    before: tuple[str, ...]
    after: tuple[str, ...]
    #: The most that a command may need meanwhile.
    leaves: Needs


_PAUSE, _RESUME = "signal STOP ovs-vswitchd", "signal CONT ovs-vswitchd"
_LINK_FLOOD = "overflow 'link set lo alias a' 'link set lo alias b'"
_ROUTE_FLOOD = "overflow 'route add 203.0.113.0/24 dev lo' 'route del 203.0.113.0/24 dev lo'"
_RESTORE_WAIT = "Open_vSwitch . other_config:flow-restore-wait"
_FAULTS = (
    _Fault(8, ("signal STOP ovsdb-server",), ("signal CONT ovsdb-server",), Needs.KERNEL),
    _Fault(8, (_PAUSE,), (_RESUME,), Needs.DATABASE),
    _Fault(2, (_PAUSE, _LINK_FLOOD), (_RESUME,), Needs.DATABASE),
    _Fault(1, (_PAUSE, _ROUTE_FLOOD), (_RESUME,), Needs.DATABASE),
    _Fault(1, ("signal TERM ovsdb-server",), ("start_database",), Needs.KERNEL),
    _Fault(1, ("signal TERM ovs-vswitchd",), ("start_switch",), Needs.DATABASE),
    _Fault(1, ("signal KILL ovs-vswitchd",), ("start_switch",), Needs.DATABASE),
    _Fault(
        1,
        ("signal TERM ovs-vswitchd", f"ovs-vsctl --no-wait set {_RESTORE_WAIT}=true"),
        ("start_switch", f"ovs-vsctl set {_RESTORE_WAIT}=false"),
        Needs.DATABASE,
    ),
)


def _draw(world: World, menu: list[actions.Action], available: Needs) -> tuple[str, ...]:
    possible = [action for action in menu if action.needs <= available]
    while True:
        (action,) = world.random.choices(possible, [action.weight for action in possible])
        if drawn := action.draw(world):
            return (drawn,) if isinstance(drawn, str) else drawn


def _fault(world: World, menu: list[actions.Action]) -> Step:
    (fault,) = world.random.choices(_FAULTS, [fault.weight for fault in _FAULTS])
    drawn = [_draw(world, menu, fault.leaves) for _ in range(world.random.randint(1, 3))]
    lines = (line.replace("ovs-vsctl", "ovs-vsctl --no-wait") for each in drawn for line in each)
    return Step(tuple(lines), fault.before, fault.after)


def features(seed: int, number: int) -> set[str]:
    """Each feature leads an episode in turn, and another is drawn to go with it."""
    names = sorted(actions.FEATURES)
    random.Random(seed).shuffle(names)
    return {names[number % len(names)], random.Random(f"{number} {seed}").choice(names)}


def episode(seed: int, number: int, length: int = EPISODE_STEPS) -> list[Step]:
    chance, chosen = random.Random(f"{seed} {number}"), features(seed, number)
    menu = [action for action in actions.ALL if action.features & {*chosen, actions.ALWAYS}]
    world = World(chance, [kind for name in sorted(chosen) for kind in actions.FEATURES[name]])
    steps = [Step(commands) for commands in world.opening()]
    while len(steps) < length:
        faulty = chance.random() < _FAULT_SHARE
        steps.append(_fault(world, menu) if faulty else Step(_draw(world, menu, Needs.SWITCH)))
    ending = ENDING if length > 2 * len(ENDING) else ()
    return [*steps[: length - len(ending)], *ending]
