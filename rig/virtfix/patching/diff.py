"""A patch in `git am` format, applied in memory without fuzz, and taken apart by hunk."""

import codecs
import email
import email.policy
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from email.headerregistry import HeaderRegistry
from functools import lru_cache
from pathlib import Path, PurePosixPath

from virtfix.core import git
from virtfix.errors import Conflict, InputError
from virtfix.sources.tree import Reader

_FILE_HEADER = re.compile(rb"^diff --git a/(.+) b/\1$", re.MULTILINE)
_HUNK_HEADER = re.compile(rb"^@@ -(\d+)\S* \+(\d+)(?:\S* @@ within (\w+)$)?.*\n", re.MULTILINE)
_END_OF_MESSAGE = re.compile(rb"^(---$|diff --git )", re.MULTILINE)
#: Stands where a name is required and the user has given none.
NOBODY = "virtfix <virtfix@localhost>"
#: Every release rewrites the top of this file, so a change to it seldom fits another release.
NEWS = "NEWS"
_TELLING_LINE = re.compile(rb"\w{3}")


@dataclass(frozen=True)
class Diff:
    author: str
    date: str
    message: str
    body: bytes
    paths: tuple[str, ...]

    def apply(self, read: Reader, *, reverse: bool = False) -> dict[str, bytes | None]:
        """The new contents of the files that change. Each keeps its line ends and its BOM."""
        return dict(_applied(self.body, tuple((path, read(path)) for path in self.paths), reverse))


# Plans for several choices of fixes apply the same patches to the same files again and again.
@lru_cache(maxsize=256)
def _applied(
    body: bytes, before: tuple[tuple[str, bytes | None], ...], reverse: bool
) -> Mapping[str, bytes | None]:
    with tempfile.TemporaryDirectory(prefix="virtfix-") as name:
        scratch = Path(name)
        for path, content in before:
            if content is not None:
                (scratch / path).parent.mkdir(parents=True, exist_ok=True)
                (scratch / path).write_bytes(plain(content))
        options = ["--whitespace=nowarn", *(["--reverse"] if reverse else [])]
        outside = {**git.PRISTINE, "GIT_CEILING_DIRECTORIES": str(scratch.parent)}
        try:
            git.run(scratch, "apply", *options, stdin=body, env=outside)
        except git.GitError as error:
            raise Conflict(_place(error.stderr)) from None
        return {
            path: styled((scratch / path).read_bytes(), like=content or b"")
            if (scratch / path).exists()
            else None
            for path, content in before
        }


def plain(content: bytes) -> bytes:
    """Without a BOM, and with LF if every line ends in CRLF."""
    content = content.removeprefix(codecs.BOM_UTF8)
    return content.replace(b"\r\n", b"\n") if _is_crlf(content) else content


def styled(content: bytes, like: bytes) -> bytes:
    bom = codecs.BOM_UTF8 if like.startswith(codecs.BOM_UTF8) else b""
    return bom + (content.replace(b"\n", b"\r\n") if _is_crlf(like) else content)


def _is_crlf(content: bytes) -> bool:
    return 0 < content.count(b"\r\n") == content.count(b"\n")


def _place(stderr: str) -> str:
    if places := re.findall(r"patch failed: (.+):(\d+)", stderr):
        return ", ".join(f"{path} differs near line {line}" for path, line in places)
    return "; ".join(line.removeprefix("error: ") for line in stderr.splitlines())


def parse(raw: bytes, origin: str) -> Diff:
    raw = plain(raw)
    end = _END_OF_MESSAGE.search(raw)
    start = _FILE_HEADER.search(raw, end.start()) if end else None
    if not end or not start:
        raise InputError(f"{origin} holds no diff. Write it with `virtfix patch export`.")
    body = raw[start.start() :]
    paths = tuple(path.decode(errors="replace") for path in _FILE_HEADER.findall(body))
    if len(paths) != len(re.findall(rb"^diff --git ", body, re.MULTILINE)):
        raise InputError(f"{origin} renames a file. Delete the old one and add the new one.")
    for path in map(PurePosixPath, paths):
        if path.is_absolute() or {"..", ".git"} & set(path.parts):
            raise InputError(f"{origin} changes {path}, which is outside the tree. Remove that.")
    head, _, text = raw[: end.start()].decode(errors="replace").partition("\n\n")
    mail = email.message_from_string(head, policy=_HEADERS)
    if not (mail["From"] and mail["Subject"]):
        raise InputError(f"{origin} has no From or no Subject. Write it with `git format-patch`.")
    subject = re.sub(r"^\[PATCH[^]]*\] *", "", str(mail["Subject"]))
    message = f"{subject}\n\n{text}".strip() + "\n"
    return Diff(str(mail["From"]), str(mail["Date"] or ""), message, body, paths)


# Unfolds and decodes every header as plain text, which never fails on a malformed one.
_HEADERS = email.policy.default.clone(header_factory=HeaderRegistry(use_default_map=False))


def load(path: Path) -> Diff:
    return parse(path.read_bytes(), str(path))


def files(body: bytes) -> list[bytes]:
    return re.split(rb"^(?=diff --git )", body, flags=re.MULTILINE)[1:]


@dataclass(frozen=True)
class Hunk:
    #: Where it begins in the old file, and in the new.
    line: int
    new_line: int
    #: With their signs and their ends.
    lines: Sequence[bytes]
    #: The function or type that it must lie in, if a port names one.
    within: str = ""

    @property
    def before(self) -> list[bytes]:
        return [line[1:] for line in self.lines if line[:1] != b"+"]

    @property
    def after(self) -> list[bytes]:
        return [line[1:] for line in self.lines if line[:1] != b"-"]


def hunks(section: bytes) -> Iterator[Hunk]:
    _, *parts = _HUNK_HEADER.split(section.partition(b"\n-- \n")[0].removesuffix(b"\n") + b"\n")
    for old, new, within, body in zip(*(parts[start::4] for start in range(4)), strict=True):
        body = body.replace(b"\n\\ No newline at end of file\n", b"\0\n")
        lines = (line for line in re.findall(rb".*\n", body) if line[:1] in b" +-")
        whole = [line.removesuffix(b"\0\n") for line in lines]
        yield Hunk(int(old), int(new), whole, (within or b"").decode())


def _changed(section: bytes, sign: bytes) -> list[bytes]:
    lines = section.partition(b"\n@@")[2].partition(b"\n-- \n")[0].split(b"\n")
    return [line[1:].strip() for line in lines if line.startswith(sign)]


def changed_lines(body: bytes) -> list[list[bytes]]:
    return [_changed(section, sign) for section in files(body) for sign in (b"+", b"-")]


def size(body: bytes) -> int:
    """The number of lines that are added or removed."""
    return sum(map(len, changed_lines(body)))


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
