"""QEMU's command line: as a script has it, as libvirt logs it, and as ps shows it."""

import json
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import TextIO

from virtfix.audit.domain import OFF, Controller, Domain, Switch, number
from virtfix.audit.lines import MAX_LINE_CHARS, Line, Unreadable, numbered

Word = tuple[str, Line]

#: The program, and then an option, perhaps after a disk. `kvm` also follows -accel.
_PROGRAM = re.compile(
    r"(?<!-accel)(?:^|[\s/'\"])(?P<name>qemu-system-[\w.-]+|qemu-kvm|kvm)['\"]?\s+"
    r"(?=(?:\S+\s+)?(?:-|\\$))"
)
_OTHER_ARCHITECTURE = re.compile(r"qemu-system-(?!x86_64|i386)")
_OPTION = re.compile(r"--?[A-Za-z][\w-]*")
_SCSI = re.compile(r"(virtio|vhost|vhost-user)-scsi(-.*)?")
_TOPOLOGY = ("sockets", "dies", "clusters", "cores", "threads")
_PS_COLUMNS_BEFORE_COMMAND = 10
MAX_COMMANDS = 2000


@dataclass(frozen=True)
class Processes:
    domains: list[Domain]
    #: The first process. A list without it shows only some users' processes.
    init: Line | None
    vswitchd: Line | None


def read_script(name: str, stream: TextIO) -> list[Domain]:
    """Every guest that a log or script starts, as it was last started."""
    domains: dict[str, Domain] = {}
    last: Domain | None = None
    lines = numbered(name, stream)
    for line in lines:
        if last and ": shutting down" in line.text:
            last.stopped = True
        elif "kvm" in line.text or "qemu-system" in line.text:
            program = _PROGRAM.search(line.text)
            if program and not line.text.startswith("#"):
                first = replace(line, text=line.text[program.end() :])
                last = _domain(program["name"], line, _shell_words(first, lines))
                domains[last.name] = last
        if len(domains) > MAX_COMMANDS:
            raise Unreadable(f"it starts over {MAX_COMMANDS} guests")
    return list(domains.values())


def read_cmdline(name: str, stream: TextIO) -> list[Domain]:
    """/proc/PID/cmdline."""
    program, *words = stream.read(MAX_LINE_CHARS).rstrip("\0\n").split("\0")
    program = PurePosixPath(program).name
    if not _PROGRAM.match(f"{program} -"):
        return []
    line = Line(name, 1, program)
    pid = number(PurePosixPath(name).parent.name)
    return [_domain(program, line, [(word, line) for word in words], pid)]


def read_ps(name: str, stream: TextIO) -> Processes | None:
    """The output of `ps auxwww`, where arguments have lost their quotes."""
    domains, init, vswitchd = [], None, None
    for line in numbered(name, stream):
        columns = line.text.split(None, _PS_COLUMNS_BEFORE_COMMAND)
        if len(columns) <= _PS_COLUMNS_BEFORE_COMMAND or not (pid := number(columns[1])):
            continue
        path, _, arguments = columns[-1].lstrip("|\\_ ").partition(" ")
        program = path.rpartition("/")[2]
        if pid == 1:
            init = line
        if program.startswith("ovs-vswitchd"):
            vswitchd = line
        elif _PROGRAM.match(f"{program} -"):
            words = [(word, line) for word in arguments.split()]
            domains.append(_domain(program, line, words, pid))
        if len(domains) > MAX_COMMANDS:
            raise Unreadable(f"it lists over {MAX_COMMANDS} guests")
    return Processes(domains, init, vswitchd) if domains or init or vswitchd else None


def _shell_words(line: Line, following: Iterator[Line]) -> list[Word]:
    """The words of one command. Takes its continuation lines from `following`."""
    words: list[Word] = []
    length = 0
    while True:
        if (length := length + len(line.text)) >= MAX_LINE_CHARS:
            raise Unreadable(f"the command at line {line.number} is over {MAX_LINE_CHARS} bytes")
        text = line.text.removesuffix("\\")
        # JSON that was pasted from ps has no quotes around it, and must keep its own.
        try:
            parts = text.split() if ' {"' in text else shlex.split(text)
        except ValueError:
            parts = text.split()
        words += [(part, line) for part in parts]
        if not line.text.endswith("\\"):
            return words
        if (next_line := next(following, None)) is None:
            raise Unreadable(f"the command is cut short at line {line.number}")
        line = next_line


def _domain(program: str, line: Line, words: Sequence[Word], pid: int | None = None) -> Domain:
    start = replace(line, text=program)
    domain = Domain(f"process {pid}" if pid else f"{line.file}:{line.number}", start, pid)
    domain.sandbox = Switch(False, start)
    apply(domain, words)
    domain.x86_kvm &= not _OTHER_ARCHITECTURE.match(program)
    return domain


def _options(words: Iterable[Word]) -> Iterator[tuple[str, str, Line]]:
    """Each option with its value. ps shows a value that holds spaces as several words."""
    found: list[tuple[str, list[str], Line]] = []
    for word, line in words:
        if _OPTION.fullmatch(word):
            found.append((word.lstrip("-"), [], line))
        elif found:
            found[-1][1].append(word)
    for option, values, line in found:
        # Only a name is likely to hold spaces. After other values come a disk, or shell syntax.
        whole = option == "name" or "".join(values[:1]).startswith("{")
        value = " ".join(values if whole else values[:1])
        yield option, value, replace(line, text=f"-{option} {value}".strip())


def _properties(value: str, implied: str) -> dict[str, str]:
    """key=value,... or JSON. The first key may be implied, and a doubled comma is a comma."""
    if value.startswith("{"):
        try:
            parsed = json.JSONDecoder().raw_decode(value)[0]
        except (ValueError, RecursionError):
            raise Unreadable(f"{value[:60]} is not JSON") from None
        return {key.replace("_", "-"): str(each).lower() for key, each in parsed.items()}
    properties = {}
    for index, item in enumerate(value.replace(",,", "\0").split(",")):
        key, equals, setting = item.replace("\0", ",").partition("=")
        if not equals:
            key, setting = (implied, key) if index == 0 else (key, "on")
        properties[key.replace("_", "-")] = setting
    return properties


def apply(domain: Domain, words: Iterable[Word]) -> None:
    """Change a domain as these arguments of QEMU would."""
    accelerators: list[str] = []
    defaults: list[str] = []
    for option, value, line in _options(words):
        match option:
            case "name":
                domain.name = _properties(value, "guest").get("guest") or domain.name
            case "enable-kvm":
                accelerators.append("kvm")
            case "accel":
                accelerators.append(_properties(value, "accel").get("accel", ""))
            case "machine" | "M":
                machine = _properties(value, "type")
                accelerators += machine["accel"].split(":") if "accel" in machine else []
                if "type" in machine:
                    domain.machine, domain.machine_type = line, machine["type"]
            case "smp":
                smp = _properties(value, "cpus")
                product = math.prod(number(smp.get(key)) or 1 for key in _TOPOLOGY)
                domain.vcpus = number(smp.get("cpus")) or product
            case "sandbox":
                domain.sandbox = Switch(_properties(value, "enable").get("enable") == "on", line)
            case "cpu":
                _apply_cpu(domain, value, line)
            case "device":
                device = _properties(value, "driver")
                if _SCSI.fullmatch(device.get("driver", "")):
                    domain.controllers.append(Controller(line, device))
            case "global":
                defaults.append(value)
            case "set":
                if found := re.fullmatch(r"device\.([^.]+)\.([^=]+)=(.*)", value):
                    domain.set_device_property(*found.groups())
    for value in defaults:
        _apply_default(domain, value)
    if accelerators and "kvm" not in accelerators:
        domain.x86_kvm = False


def _apply_cpu(domain: Domain, value: str, line: Line) -> None:
    features = _properties(value.lower(), "model")
    model = features.pop("model", "qemu64")
    domain.cpu, domain.cpu_model = line, "host" if model == "max" else model
    domain.features.clear()
    for name, setting in features.items():
        on = not name.startswith("-") and setting not in OFF
        domain.set_feature(name.lstrip("+-"), on, line)


def _apply_default(domain: Domain, value: str) -> None:
    """-global, in either of its forms."""
    given = _properties(value, "driver")
    if "property" in given:
        given = {f"{given.get('driver')}.{given['property']}": given.get("value", "")}
    for key, setting in given.items():
        driver, _, name = key.replace("_", "-").partition(".")
        family = _SCSI.fullmatch(driver)
        for controller in domain.controllers:
            if family and controller.properties["driver"].startswith(f"{family[1]}-scsi"):
                controller.properties.setdefault(name, setting)
