"""The MSI under Wine's msiexec, with stand-ins for the driver and for pnputil."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from standins import windriver
from virtfix.packages import msi

pytestmark = pytest.mark.nightly

KEY = r"HKLM\SYSTEM\CurrentControlSet\Services\vioscsi\Parameters\Device"
# A Unix process has only the low byte of Windows' status.
FAILED, RESTART = 1603 % 256, 3010 % 256


class Wine:
    def __init__(self, prefix):
        self.drive = prefix / "drive_c"
        self.env = {
            **os.environ,
            "WINEPREFIX": str(prefix),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
            "DISPLAY": "",
        }

    def run(self, *argv):
        """Output goes to a file: Wine's services would hold a pipe open."""
        with (self.drive.parent / "output").open("w+") as output:
            done = subprocess.run(argv, env=self.env, stdout=output, stderr=output, timeout=1800)
            output.seek(0)
            return done.returncode, output.read()

    def msiexec(self, verb, package, *properties, pnputil=0):
        (self.drive / "status.txt").write_text(str(pnputil))
        return self.run(
            "wine", "msiexec", verb, f"Z:{package}".replace("/", "\\"), "/qn", *properties
        )[0]

    def limits(self):
        found = re.findall(r"(\w+) +REG_DWORD +(\w+)", self.run("wine", "reg", "query", KEY)[1])
        return {name: int(value, 16) for name, value in found}

    def version(self):
        inf = self.drive / "Program Files/virtfix/vioscsi/vioscsi.inf"
        return re.search(r"2026,([\d.]+)", inf.read_text())[1] if inf.exists() else None

    def calls(self):
        log = self.drive / "pnputil.log"
        return log.read_text().splitlines() if log.exists() else []


@pytest.fixture
def wine(tmp_path):
    (tmp_path / "wine").mkdir()
    wine = Wine(tmp_path / "wine")
    try:
        # The server stays, or each command would start Windows' services again.
        wine.run("wineserver", "--persistent")
        assert wine.run("wine", "wineboot", "--init")[0] == 0
        source = Path(windriver.__file__).with_name("pnputil.c")
        target = wine.drive / "windows/system32/pnputil.exe"
        compiler = ["x86_64-w64-mingw32-gcc", "-Wall", "-Wextra", "-Werror"]
        subprocess.run([*compiler, "-o", target, source], check=True)
        yield wine
    finally:
        wine.run("wineserver", "--kill")


def test_install_upgrade_refused_downgrade_and_removal(rig, wine, tmp_path):
    def package(version):
        return msi.build(rig, windriver.write(tmp_path / version, version), tmp_path)[0]

    ancient, old, new = map(package, ("100.1.1.900", "100.1.2.300", "100.1.2.400"))
    call = r"/add-driver|C:\Program Files\virtfix\vioscsi\vioscsi.inf|/install"

    assert wine.msiexec("/i", old, "PHYSICALBREAKS=9999") == FAILED
    assert wine.calls() == []
    assert wine.msiexec("/i", old, pnputil=5) == FAILED
    assert (wine.version(), wine.calls()) == (None, [call])

    assert wine.msiexec("/i", ancient, pnputil=259) == 0
    assert (wine.version(), wine.limits()) == ("100.1.1.900", {})
    assert wine.msiexec("/i", old, "PHYSICALBREAKS=64", "ALLOWLONGCHAINS=0") == RESTART
    assert wine.limits() == {"PhysicalBreaks": 64, "AllowLongChains": 0}

    assert wine.msiexec("/i", new, pnputil=3010) == RESTART
    assert wine.version() == "100.1.2.400"
    assert wine.limits() == {"PhysicalBreaks": 64, "AllowLongChains": 0}
    for older in (old, ancient):
        assert wine.msiexec("/i", older) == FAILED
        assert wine.version() == "100.1.2.400"

    assert wine.msiexec("/x", new) == 0
    assert (wine.version(), wine.limits()) == (None, {})
    # Neither the refusals nor the removal touched the driver store.
    assert wine.calls() == [call] * 4
