"""Open vSwitch's side of a host: its database, and what ovs-vswitchd says when it is asked."""

import json
import os
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from virtfix.workloads.ovs.differential.facts import ABSENT, Aspect, Facts, Key
from virtfix.workloads.ovs.differential.kernel import Kernel, Link
from virtfix.workloads.ovs.differential.observer import Observer, Operation, Reply, Request
from virtfix.workloads.ovs.differential.world import FAR_NETWORKS

_RUN = "/run/openvswitch"
#: The columns that ovs-vswitchd writes. The others hold what the steps put there.
_WRITTEN = {
    "Open_vSwitch": "cur_cfg datapath_types",
    "Bridge": "datapath_id datapath_version status rstp_status",
    "Port": "status rstp_status bond_active_slave",
    "Interface": "ofport error ifindex mac_in_use admin_state link_state link_speed "
    "duplex mtu lacp_current status bfd_status cfm_fault",
}
_CONTEXT = {
    "Open_vSwitch": "",
    "Bridge": "name",
    "Port": "name interfaces bond_mode",
    "Interface": "_uuid name link_resets",
}
#: Keys of those columns that tell the time, or that follow the order of random UUIDs.
_UNSTEADY = {"stp_sec_in_state", "stp_port_id", "rstp_port_id", "rstp_designated_port_id"}
_COMMANDS = ("dpif/show", "stp/show", "rstp/show")
_LOOKUPS = tuple(f"ovs/route/lookup {network}.77" for network in FAR_NETWORKS)

_OPENFLOW = struct.Struct(">BBHI")
_OPENFLOW_1_3, _HELLO, _MULTIPART_REQUEST, _MULTIPART_REPLY = 4, 0, 18, 19
_PORT_DESC, _MULTIPART_BYTES = 13, 16
_DESCRIBE_PORTS = (
    _OPENFLOW.pack(_OPENFLOW_1_3, _HELLO, _OPENFLOW.size, 0)
    + _OPENFLOW.pack(_OPENFLOW_1_3, _MULTIPART_REQUEST, _MULTIPART_BYTES, 1)
    + struct.pack(">H6x", _PORT_DESC)
)
_PORT = struct.Struct(">I4x6s2x16s8I")
_PORT_FIELDS = ("config", "state", "current", "advertised", "supported", "peer", "speed", "top")

Row = dict[str, Any]


def _ask(socket: str, data: bytes) -> Request:
    return Operation.ASK, f"{_RUN}/{socket}\0".encode() + data


def _call(method: str, *params: object) -> bytes:
    return json.dumps({"id": 0, "method": method, "params": params}).encode()


def _results(reply: Reply) -> Iterator[Any]:
    text, at = reply.text, 0
    while at < len(text):
        message, at = json.JSONDecoder().raw_decode(text, at)
        yield message["result"] if message["error"] is None else message["error"]


def _select(observer: Observer, columns: Mapping[str, str]) -> dict[str, list[Row]]:
    """Empty if the server does not answer."""
    selects = (
        {"op": "select", "table": table, "where": [], "columns": names.split()}
        for table, names in columns.items()
    )
    reply = observer.call(*_ask("db.sock", _call("transact", "Open_vSwitch", *selects)))
    tables: list[Row] = next(_results(reply), [])
    return {name: table["rows"] for name, table in zip(columns, tables, strict=False)}


def _members(value: Any) -> list[Any]:
    return list(value[1]) if isinstance(value, list) and value[0] in ("set", "map") else [value]


def ports(reply: Reply) -> Iterator[tuple[Any, ...]]:
    """The port descriptions among OpenFlow messages."""
    rest = reply.data
    while len(rest) >= _OPENFLOW.size:
        _, kind, length, _ = _OPENFLOW.unpack_from(rest)
        if length < _OPENFLOW.size:
            raise ValueError(f"an OpenFlow message of {length} bytes")
        message, rest = rest[:length], rest[length:]
        if kind == _MULTIPART_REPLY:
            starts = range(_MULTIPART_BYTES, len(message) - _PORT.size + 1, _PORT.size)
            yield from (_PORT.unpack_from(message, at) for at in starts)


class Switch:
    """One look at the database, which wakes its server but not ovs-vswitchd."""

    def __init__(self, observer: Observer, kernel: Kernel) -> None:
        self._observer, self._kernel = observer, kernel
        columns = {table: f"{_CONTEXT[table]} {names}" for table, names in _WRITTEN.items()}
        self._tables = _select(observer, columns)
        self._pid = observer.read(f"{_RUN}/ovs-vswitchd.pid").strip()
        running = observer.read(f"/proc/{self._pid}/comm").strip() == "ovs-vswitchd"
        #: The interfaces of the bonds that balance. Which of them a frame takes is left to chance.
        self.balanced = dict(self._balanced())
        self.facts: Facts = {
            Key(Aspect.DAEMON, "ovs-vswitchd", "runs"): str(running),
            Key(Aspect.DAEMON, "ovsdb-server", "answers"): str(bool(self._tables)),
        }
        for table, rows in self._tables.items():
            for row in rows:
                self._note_row(table, row)

    def _balanced(self) -> Iterator[tuple[str, str]]:
        names = {row["_uuid"][1]: row["name"] for row in self._tables.get("Interface", ())}
        for port in self._tables.get("Port", ()):
            if port["bond_mode"] in ("balance-slb", "balance-tcp"):
                yield from ((names[uuid], port["name"]) for _, uuid in _members(port["interfaces"]))

    def _note_row(self, table: str, row: Row) -> None:
        name = row.get("name", ".")
        for column in _WRITTEN[table].split():
            values = _members(row[column])
            if column == "bond_active_slave" and name in self.balanced.values():
                values = ["a member" for _ in values]
            elif column == "ifindex":
                values = [self._index(name, value) for value in values]
            if values and isinstance(values[0], list):
                texts = {f"{column}:{key}": text for key, text in values if key not in _UNSTEADY}
            else:
                texts = {column: " ".join(map(str, values))} if values else {}
            for field, text in texts.items():
                self.facts[Key(Aspect.DATABASE, name, f"{table}.{field}")] = self._kernel.steady(
                    text
                )

    def _index(self, name: str, index: int) -> str:
        """Indexes follow the order in which links were made, which is not always fixed."""
        names = [link.name for link in self._kernel.links if link.index == index]
        owner = name if name in names else min(names, default="no link")
        return f"<index of {owner}>" if index else ABSENT

    def resets(self, earlier: "Switch") -> Facts:
        """Whether each change of carrier since then was counted.

        Stock counts some changes three times, so the counts themselves cannot be compared.
        """
        before = {(r["name"], str(r["ifindex"])): r for r in earlier._tables.get("Interface", ())}
        return {
            Key(Aspect.DATABASE, row["name"], "Interface.link_resets"): "missed a change"
            for row in self._tables.get("Interface", ())
            if (old := before.get((row["name"], str(row["ifindex"]))))
            and {str(old["link_state"]), str(row["link_state"])} == {"up", "down"}
            and old["link_resets"] == row["link_resets"]
        }

    def _bridges(self) -> list[str]:
        return sorted(row["name"] for row in self._tables.get("Bridge", ()))

    def question(self, list_routes: bool = True) -> Facts:
        """What only ovs-vswitchd can tell. This wakes it, and listing its routes loads them all."""
        routes = ("ovs/route/show",) if list_routes else _LOOKUPS
        commands = (*_COMMANDS, *routes)
        calls = b"".join(_call(*command.split()) for command in commands)
        control = _ask(f"ovs-vswitchd.{self._pid}.ctl", calls)
        openflow = (_ask(f"{bridge}.mgmt", _DESCRIBE_PORTS) for bridge in self._bridges())
        answers, *descriptions = self._observer.calls(control, *openflow)
        facts: Facts = {}
        if answers.code:
            facts[Key(Aspect.DAEMON, "ovs-vswitchd", "answers")] = os.strerror(-answers.code)
        texts = dict(zip(commands, _results(answers), strict=False))
        facts.update(self._datapath(texts.get("dpif/show", "")))
        for command in routes:
            for line in self._kernel.steady(texts.get(command, "")).splitlines():
                facts[Key(Aspect.ROUTE, command, " ".join(line.split()))] = "listed"
        for command in ("stp/show", "rstp/show"):
            for row in map(str.split, texts.get(command, "").splitlines()):
                if len(row) == 5 and row[3].isdigit():
                    facts[Key(Aspect.DATAPATH, row[0], command)] = " ".join(row[1:4])
        for bridge, reply in zip(self._bridges(), descriptions, strict=True):
            for number, mac, name, *words in ports(reply):
                fields = dict(zip(_PORT_FIELDS, map(str, words), strict=True))
                fields |= {"port": f"{number} of {bridge}", "address": mac.hex(":")}
                for field, text in fields.items():
                    key = Key(Aspect.OPENFLOW, name.rstrip(b"\0").decode(), field)
                    facts[key] = self._kernel.steady(text)
        return facts

    def _datapath(self, listing: str) -> Iterator[tuple[Key, str]]:
        """The kernel's port that ovs-vswitchd takes each of its own for."""
        kind = ""
        for line in listing.splitlines():
            if found := re.match(r"(\w+)@", line):
                kind = found[1]
            elif found := re.match(r"\s+(\S+) \d+/(\w+):(.*)", line):
                name, number, settings = found.groups()
                if kind == "system" and number.isdigit():
                    number = self._kernel.vports.get(int(number), "a port that the kernel lacks")
                elif number.isdigit():
                    number = "a port in userspace"
                yield Key(Aspect.DATAPATH, name, "stands for"), number + settings

    def counters(self, earlier: Sequence[Link]) -> Facts:
        """Whether the database's packet counts lie between the kernel's of then and of now.

        The counts themselves depend on timers. An internal port has its directions swapped.
        """
        rows = _select(self._observer, {"Interface": "name statistics"}).get("Interface", ())
        low = {(link.name, link.index): link.packets for link in earlier}
        high = {link.name: link for link in Kernel(self._observer).links}
        facts = {}
        for row in rows:
            counts = dict(_members(row["statistics"]))
            facts[Key(Aspect.COUNTERS, row["name"], "kinds")] = " ".join(sorted(counts))
            if (link := high.get(row["name"])) and "rx_packets" in counts:
                floor = low.get((link.name, link.index), (0, 0))
                pair = (counts["rx_packets"], counts["tx_packets"])
                current = any(
                    all(a <= b <= c for a, b, c in zip(floor, each, link.packets, strict=True))
                    for each in (pair, pair[::-1])
                )
                facts[Key(Aspect.COUNTERS, row["name"], "are the link's")] = str(current)
        return facts
