"""Plays steps on two hosts at once, and waits after each for the two to agree."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeVar

from virtfix.workloads.ovs.differential.actions import DISPATCH_MODE, PURGE, UNRELATED_EVENT
from virtfix.workloads.ovs.differential.facts import (
    ABSENT,
    Aspect,
    Difference,
    Facts,
    Key,
    differences,
)
from virtfix.workloads.ovs.differential.kernel import Kernel, Link, links
from virtfix.workloads.ovs.differential.observer import Observer, Operation, Reply
from virtfix.workloads.ovs.differential.steps import MANY_ROUTES, REST, Step
from virtfix.workloads.ovs.differential.switch import Switch

T = TypeVar("T")

#: The time in which the patches promise to do what stock does at once.
HEALING_S = 2
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 1.0
_CARRIER_LOOKS, _CARRIER_PAUSE_S = 10, 0.15
#: Each waits three seconds for the guest to fall quiet.
_RESTLESS_LOOKS = 3
_MAX_LOGGED = 4
_BUSY = Key(Aspect.DAEMON, "the host", "is busy")


class Intended(StrEnum):
    """The differences from stock that the patches mean to make. The manual lists each."""

    SOONER = "repaired sooner"
    RENAMED = "counters outlast a rename"
    RESTLESS = "stock never falls idle"
    MOVED = "stock misses a move"
    STALE = "stock keeps a stale flow"


class Host:
    """One side. A look has two parts, since asking ovs-vswitchd could make it catch up."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.replies: list[Reply] = []
        self.facts: Facts = {}
        self.changing = False
        self.busy_looks = 0
        self._quiet = True
        self._many_routes = False
        self._kernel: Kernel | None = None
        self._switch: Switch | None = None
        self._before_step: Switch | None = None
        self._before_rest: Sequence[Link] | None = None
        self._agent: Facts = {}

    def begin(self) -> None:
        self.observer.begin()
        self._kernel = self._switch = None
        self._many_routes = False

    def take(self, step: Step) -> None:
        self._before_step, self._before_rest, self._agent = self._switch, None, {}
        self._many_routes |= step == MANY_ROUTES
        if step == REST and self._kernel:
            self._before_rest = self._kernel.links
            self._kernel.sflow_agent()
        self.replies, self.busy_looks = [], 0
        for line in step.lines:
            reply, self._quiet = self.observer.run(line)
            self.replies.append(reply)

    def await_carriers(self) -> None:
        for _ in range(_CARRIER_LOOKS):
            if not any(link.changing for link in links(self.observer)):
                return
            time.sleep(_CARRIER_PAUSE_S)

    def watch(self, settle: bool) -> None:
        quiet = self.observer.call(Operation.QUIET).code if settle else self._quiet
        kernel = self._kernel = Kernel(self.observer)
        self._switch = Switch(self.observer, kernel)
        self.busy_looks = 0 if quiet else self.busy_looks + 1
        self.changing = not quiet or any(link.changing for link in kernel.links)
        self.facts = kernel.facts | self._switch.facts | ({} if quiet else {_BUSY: "True"})
        for number, reply in enumerate(self.replies, 1):
            self.facts[Key(Aspect.COMMAND, str(number), "exit status")] = str(reply.code)
        if self._before_step:
            self.facts |= self._switch.resets(self._before_step)
        if self._before_rest is not None:
            self._agent = kernel.sflow_agent() or self._agent
            self.facts |= self._switch.counters(self._before_rest) | self._agent

    def question(self) -> None:
        assert self._kernel and self._switch
        balanced = self._switch.balanced
        groups = balanced | {f"{name}p": f"{bond}'s peers" for name, bond in balanced.items()}
        senders = [link for link in self._kernel.links if _sends(link) and link.name not in groups]
        self.facts |= self._switch.question(list_routes=not self._many_routes)
        self.facts |= self._kernel.broadcast(senders, groups)


def _sends(link: Link) -> bool:
    """Whether a frame that is sent on this link enters the switch."""
    outer = link.kind == "openvswitch" or (link.kind == "veth" and link.name.endswith("p"))
    return link.up and not link.away and (outer or link.name.startswith("br"))


def _follows(facts: Facts, name: str) -> bool | None:
    """Whether the database knows an internal port in another namespace for what it is, if so.

    Once Open vSwitch has noticed the move, it gives the port no ifindex.
    """
    if facts.get(Key(Aspect.LINK, f"{name} (away)", "kind")) != "openvswitch":
        return None
    row = [
        facts.get(Key(Aspect.DATABASE, name, f"Interface.{column}"), ABSENT)
        for column in ("ifindex", "mtu")
    ]
    return row == [ABSENT, facts[Key(Aspect.LINK, f"{name} (away)", "mtu")]]


def _help_for_stock(step: Step, found: Sequence[Difference]) -> tuple[str, Intended]:
    """A command that lets stock catch up, and what it means if that ends the difference."""
    if DISPATCH_MODE in str(step) and all(each.key.aspect is Aspect.PACKETS for each in found):
        # A new mode deletes the datapath's flows, and stock does not know the setting.
        return PURGE, Intended.STALE
    # A paced reconfiguration can repair what stock leaves until its next event.
    return UNRELATED_EVENT, Intended.SOONER


@dataclass
class Outcome:
    #: How many steps were taken. If there are differences, the last of them showed these.
    taken: int = 0
    differences: list[Difference] = field(default_factory=list)
    #: The last that was seen of stock.
    stock: Facts = field(default_factory=dict)
    #: How many steps showed each intended difference.
    intended: Counter[Intended] = field(default_factory=Counter)
    failed_commands: int = 0
    #: The longest that the sides took to agree, without help.
    slowest_s: float = 0
    log: list[str] = field(default_factory=list)

    def note(self, reason: Intended, shown: Sequence[Difference]) -> None:
        self.intended[reason] += 1
        self.log.append(f"    intended: {reason}")
        self.log += (f"        {each}" for each in shown[:_MAX_LOGGED])


class Pair:
    def __init__(self, stock: Observer, subject: Observer, threads: Executor) -> None:
        self.stock, self.subject, self._threads = Host(stock), Host(subject), threads

    def both(self, act: Callable[[Host], T]) -> tuple[T, T]:
        other = self._threads.submit(act, self.stock)
        own = act(self.subject)
        return other.result(), own

    def look(self, settle: bool = True, thorough: bool = False) -> list[Difference]:
        """Unless `thorough`, ovs-vswitchd is left alone while the kernel or the database differ."""
        self.both(lambda host: host.watch(settle))
        if thorough or (not self._changing() and all(map(self._is_renamed, self._differences()))):
            self.both(Host.question)
        return [each for each in self._differences() if not self._is_renamed(each)]

    def _differences(self) -> list[Difference]:
        return differences(self.stock.facts, self.subject.facts)

    def _is_renamed(self, found: Difference) -> bool:
        """On the userspace datapath, stock has no counters for a link that has lost its name."""
        if found.key.aspect is not Aspect.COUNTERS or found.stock:
            return False
        names = {key.subject for key in self.stock.facts if key.aspect is Aspect.LINK}
        return "ovs-netdev" in names and found.key.subject not in names

    def _only_stock_missed_a_move(self, found: Sequence[Difference]) -> bool:
        return bool(found) and all(
            _follows(self.subject.facts, name) and _follows(self.stock.facts, name) is False
            for name in {each.key.subject for each in found}
        )

    def _changing(self) -> bool:
        return self.stock.changing or self.subject.changing

    def play(self, steps: Sequence[Step], patience_s: float) -> Outcome:
        """From empty hosts, up to the first step after which they do not come to agree."""
        self.both(Host.begin)
        outcome = Outcome()
        for step in steps:
            self._take(step, outcome)
            agreed = self._settle(step, outcome, patience_s)
            outcome.stock = self.stock.facts
            if not agreed:
                break
        return outcome

    def _take(self, step: Step, outcome: Outcome) -> None:
        self.both(lambda host: host.take(step))
        outcome.taken += 1
        outcome.log.append(str(step))
        failures = [reply.text.strip() for reply in self.stock.replies if reply.code]
        outcome.failed_commands += len(failures)
        outcome.log += (f"    failed: {text}" for text in failures)

    def _settle(self, step: Step, outcome: Outcome, patience_s: float) -> bool:
        """Only the pauses count as time, so the work of a slow host uses up no patience."""
        waited_s, pause_s = 0.0, _FIRST_PAUSE_S
        behind: list[Difference] = []
        found = self.look(settle=False)
        while (found or self._changing()) and waited_s < patience_s:
            if self.stock.busy_looks == _RESTLESS_LOOKS:
                outcome.note(Intended.RESTLESS, ())
                return False
            if behind and self._only_stock_missed_a_move(found):
                outcome.note(Intended.MOVED, found)
                return False
            if found and not behind and waited_s > HEALING_S:
                behind = found
                self.stock.observer.run(_help_for_stock(step, behind)[0])
            elif not found and not waited_s:
                self.both(Host.await_carriers)
                waited_s = pause_s
            else:
                time.sleep(pause_s)
                waited_s, pause_s = waited_s + pause_s, min(2 * pause_s, _LONGEST_PAUSE_S)
            found = self.look()
        if found or self._changing():
            outcome.differences = self.look(thorough=True)
        if outcome.differences:
            outcome.log += (f"    DIFFERS: {each}" for each in outcome.differences)
            return False
        if renamed := self._differences():
            outcome.note(Intended.RENAMED, renamed)
        if moved := [d for d in behind if self.stock.facts.get(d.key, ABSENT) == d.subject]:
            outcome.note(_help_for_stock(step, behind)[1], moved)
        elif waited_s > outcome.slowest_s:
            outcome.slowest_s = waited_s
        if waited_s > HEALING_S and not moved:
            outcome.log.append(f"    agreed after {waited_s:.1f} s")
            outcome.log += (f"        {each}" for each in behind[:_MAX_LOGGED])
        return True
