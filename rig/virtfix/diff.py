"""A patch in `git am` format, applied to contents in memory and without fuzz."""

import codecs
import email
import email.policy
import re
import tempfile
from dataclasses import dataclass
from email.headerregistry import HeaderRegistry
from pathlib import Path, PurePosixPath

from virtfix import git
from virtfix.errors import Conflict, InputError
from virtfix.tree import Reader

_FILE_HEADER = re.compile(rb"^diff --git a/(.+) b/\1$", re.MULTILINE)
_END_OF_MESSAGE = re.compile(rb"^(---$|diff --git )", re.MULTILINE)


@dataclass(frozen=True)
class Diff:
    author: str
    date: str
    message: str
    body: bytes
    paths: tuple[str, ...]

    def apply(self, read: Reader, *, reverse: bool = False) -> dict[str, bytes | None]:
        """The new contents of the files that change. Each keeps its line ends and its BOM."""
        before = {path: read(path) for path in self.paths}
        with tempfile.TemporaryDirectory(prefix="virtfix-") as name:
            scratch = Path(name)
            for path, content in before.items():
                if content is not None:
                    (scratch / path).parent.mkdir(parents=True, exist_ok=True)
                    (scratch / path).write_bytes(self._plain(content))
            options = ["--whitespace=nowarn", *(["--reverse"] if reverse else [])]
            outside = {**git.PRISTINE, "GIT_CEILING_DIRECTORIES": str(scratch.parent)}
            try:
                git.run(scratch, "apply", *options, stdin=self.body, env=outside)
            except git.GitError as error:
                raise Conflict(_place(error.stderr)) from None
            return {
                path: self._styled((scratch / path).read_bytes(), like=content or b"")
                if (scratch / path).exists()
                else None
                for path, content in before.items()
            }

    @staticmethod
    def _plain(content: bytes) -> bytes:
        content = content.removeprefix(codecs.BOM_UTF8)
        return content.replace(b"\r\n", b"\n") if _is_crlf(content) else content

    @staticmethod
    def _styled(content: bytes, like: bytes) -> bytes:
        bom = codecs.BOM_UTF8 if like.startswith(codecs.BOM_UTF8) else b""
        return bom + (content.replace(b"\n", b"\r\n") if _is_crlf(like) else content)


def _is_crlf(content: bytes) -> bool:
    return 0 < content.count(b"\r\n") == content.count(b"\n")


def _place(stderr: str) -> str:
    if places := re.findall(r"patch failed: (.+):(\d+)", stderr):
        return ", ".join(f"{path} differs near line {line}" for path, line in places)
    return "; ".join(line.removeprefix("error: ") for line in stderr.splitlines())


def parse(raw: bytes, origin: str) -> Diff:
    raw = Diff._plain(raw)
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
