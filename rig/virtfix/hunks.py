"""Takes git's diffs apart, by file and by hunk."""

import codecs
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from virtfix.diff import Diff
from virtfix.tree import Reader

#: Every release rewrites the top of this file, so a change to it seldom fits another release.
NEWS = "NEWS"
_TELLING_LINE = re.compile(rb"\w{3}")


def files(body: bytes) -> list[bytes]:
    return re.split(rb"^(?=diff --git )", body, flags=re.MULTILINE)[1:]


def _changed(section: bytes, sign: bytes) -> list[bytes]:
    lines = section.partition(b"\n@@")[2].partition(b"\n-- \n")[0].split(b"\n")
    return [line[1:].strip() for line in lines if line.startswith(sign)]


def size(body: bytes) -> int:
    """The number of lines that are added or removed."""
    return sum(len(_changed(section, sign)) for section in files(body) for sign in (b"+", b"-"))


def without(diff: Diff, paths: Collection[str]) -> Diff:
    parts = zip(diff.paths, files(diff.body), strict=True)
    kept = {path: section for path, section in parts if path not in paths}
    return replace(diff, body=b"".join(kept.values()), paths=tuple(kept)) if kept else diff


def mentioning(body: bytes, names: Sequence[str]) -> bytes:
    """Only the hunks that add or remove one of the names."""
    kept = []
    for section in files(body):
        header, *hunks = re.split(rb"^(?=@@ )", section, flags=re.MULTILINE)
        pattern = rf"^[-+].*\b({'|'.join(map(re.escape, names))})\b".encode()
        if wanted := [hunk for hunk in hunks if re.search(pattern, hunk, re.MULTILINE)]:
            kept += [header, *wanted]
    return b"".join(kept)


def added_lines(diff: Diff) -> dict[str, set[bytes]]:
    """What the diff adds to each file, less blank lines and lone brackets."""
    return {
        path: set(filter(_TELLING_LINE.search, _changed(section, b"+")))
        for path, section in zip(diff.paths, files(diff.body), strict=True)
    }


def has_added_lines(diff: Diff, read: Reader) -> bool:
    """Whether every line that the diff adds stands somewhere in its file."""

    def lines(path: str) -> set[bytes]:
        content = (read(path) or b"").removeprefix(codecs.BOM_UTF8)
        return {line.strip() for line in content.split(b"\n")}

    return all(added <= lines(path) for path, added in added_lines(diff).items())
