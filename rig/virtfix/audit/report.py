"""What was kept of a report's files, and which of its files are wanted."""

import gzip
import io
import pickle
import re
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import IO, Any, TypeVar

from virtfix.audit import sources
from virtfix.audit.lines import Line, Unreadable
from virtfix.audit.sources import Source
from virtfix.errors import InputError

T = TypeVar("T")

MAX_KEPT_MIB = 24
_BYTES_PER_FILE = 300
_MAX_PATH_CHARS = 512
#: Archives put a report in a folder, and people put that in another.
_UP_TO_TWO_FOLDERS = r"(?P<top>(?:[^/]+/){0,2}?)"


@dataclass(frozen=True)
class Place:
    """A wanted file."""

    #: The folder that holds its report, with a final slash.
    top: str
    name: str
    source: Source[Any]
    #: Which of the source's paths it matched.
    rank: int = 0


@dataclass
class Report:
    found: dict[Source[Any], dict[Place, Any]] = field(default_factory=dict)
    #: Files that are there and could not be used, with the reason.
    unread: dict[Place, str] = field(default_factory=dict)
    _kept_bytes: int = 0

    def add(self, place: Place, content: IO[bytes], encoding: str = "utf-8-sig") -> None:
        binary = gzip.GzipFile(fileobj=content) if place.name.endswith(".gz") else content
        text = io.TextIOWrapper(binary, encoding, errors="replace")
        try:
            value = place.source.read(place.name, text)
        except (Unreadable, OSError, EOFError, zlib.error) as error:
            self.skip(place, getattr(error, "strerror", None) or str(error))
            return
        finally:
            text.detach()
        if value:
            self.charge(len(pickle.dumps(value)))
            self.found.setdefault(place.source, {})[place] = value

    def skip(self, place: Place, reason: str) -> None:
        self.charge(len(place.name) + len(reason))
        self.unread[place] = reason

    def charge(self, size: int) -> None:
        self._kept_bytes += size + _BYTES_PER_FILE
        if self._kept_bytes > MAX_KEPT_MIB << 20:
            raise InputError(
                f"The report holds over {MAX_KEPT_MIB} MiB of evidence, far more than one host "
                "gives. Audit one host's report at a time."
            )

    def narrow(self, title: str) -> None:
        """Keep the one report, wherever its top is. Like-named files elsewhere are dropped."""
        tops = defaultdict(set)
        for source, files in self.found.items():
            for place in files:
                tops[place.top].add(source)
        if not tops:
            causes = "".join(f" {p.name}: {why}." for p, why in list(self.unread.items())[:3])
            raise InputError(
                f"{title} holds no file that the audit reads.{causes} Give the top of a "
                "sosreport, a domain's XML, or a file with QEMU's command line."
            )
        top = max(sorted(tops), key=lambda top: len(tops[top]))
        hosts = sorted(
            other
            for other, found in tops.items()
            if other.count("/") == top.count("/") and found & {sources.CPUINFO, sources.RELEASE}
        )
        if len(hosts) > 1:
            raise InputError(
                f"{title} holds {len(hosts)} reports ({', '.join(hosts[:3])}). Give one of them."
            )
        for source, files in self.found.items():
            self.found[source] = {place: v for place, v in files.items() if place.top == top}
        self.unread = {place: why for place, why in self.unread.items() if place.top == top}

    def files(self, source: Source[T]) -> list[T]:
        """What each of a source's files gave, the most trusted first."""
        files = self.found.get(source, {})
        return [files[place] for place in sorted(files, key=lambda p: (p.rank, p.name))]

    def lines(self, source: Source[list[Line]]) -> list[Line]:
        """The lines of the most trusted file."""
        return next(iter(self.files(source)), [])

    def line(self, source: Source[list[Line]], *words: str) -> Line | None:
        """The last line of the most trusted file that holds all these words."""
        found = (line for line in self.lines(source) if all(word in line.text for word in words))
        return next(reversed(list(found)), None)


def _pattern(path: str) -> str:
    escaped = re.escape(path).replace(re.escape("[0-9]"), "[0-9]")
    return escaped.replace(r"\*\*/", "(?:[^/]+/)+").replace(r"\*", "[^/]*")


@cache
def _wanted() -> tuple[re.Pattern[str], list[tuple[Source[Any], int]]]:
    paths = [(source, rank) for source in sources.ALL for rank in range(len(source.paths))]
    choices = "|".join(f"({_pattern(source.paths[rank])})" for source, rank in paths)
    return re.compile(f"{_UP_TO_TWO_FOLDERS}(?:{choices})"), paths


def place_of(path: str) -> Place | None:
    """Says whether a path, from the top of a folder or an archive, is wanted."""
    pattern, paths = _wanted()
    match = pattern.fullmatch(path) if len(path) <= _MAX_PATH_CHARS else None
    if match is None or match.lastindex is None:
        return None
    return Place(match["top"], match[match.lastindex], *paths[match.lastindex - 2])
