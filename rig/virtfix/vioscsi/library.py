"""Compiles the limits module and the models of upstream into a shared library.

The build hook runs this file before the package is installed, so it imports nothing of ours.
"""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

NAME = "libvioscsi.so"
#: From the project's top.
SOURCES = Path("virtio-win/limits")


def build(root: Path, folder: Path) -> Path:
    """Write the library into the folder, whole or not at all. Raises OSError."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    sources = sorted((root / SOURCES).glob("*.c"))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch) / NAME
        flags = ["-O2", "-ffreestanding", "-nostdlib", "-fno-stack-protector", "-fPIC", "-shared"]
        try:
            subprocess.run([*compiler, *flags, "-o", output, *sources], check=True)
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            raise OSError(
                f"Cannot compile the vioscsi limits module with {compiler[0]}. "
                "Install gcc, or name a working C compiler in CC."
            ) from error
        return output.replace(folder / NAME)


def is_current(root: Path, folder: Path) -> bool:
    library = folder / NAME
    newest = max(source.stat().st_mtime for source in (root / SOURCES).iterdir())
    return library.exists() and library.stat().st_mtime >= newest
