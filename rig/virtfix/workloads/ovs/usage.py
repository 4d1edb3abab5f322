"""What the threads of Open vSwitch's daemons have used, by the guest's scheduler."""

import re
from dataclasses import dataclass

from virtfix.vm.guest import Guest


@dataclass(frozen=True)
class Usage:
    """Totals since the daemons started, or the difference of two such."""

    seconds: float
    main_ms: float
    #: Of all threads of ovs-vswitchd, as are the wakeups.
    vswitchd_ms: float
    server_ms: float
    wakeups: int

    def __sub__(self, earlier: "Usage") -> "Usage":
        return Usage(
            self.seconds - earlier.seconds,
            self.main_ms - earlier.main_ms,
            self.vswitchd_ms - earlier.vswitchd_ms,
            self.server_ms - earlier.server_ms,
            self.wakeups - earlier.wakeups,
        )


@dataclass(frozen=True)
class Meter:
    """Reading it wakes neither daemon."""

    guest: Guest
    vswitchd: int
    server: int

    @classmethod
    def of(cls, guest: Guest) -> "Meter":
        files = (f"/run/openvswitch/{name}.pid" for name in ("ovs-vswitchd", "ovsdb-server"))
        return cls(guest, *map(int, guest.run("cat", *files).stdout.split()))

    def read(self) -> Usage:
        names = ("--include=schedstat", "--include=status", "--include=uptime")
        places = (f"/proc/{self.vswitchd}/task", f"/proc/{self.server}/task", "/proc/uptime")
        pattern = "^([0-9.]+ |voluntary_ctxt_switches:)"
        # Some of a thread's other files cannot be read, which grep reports in its status.
        text = self.guest.run("grep", "-rE", *names, pattern, *places, check=False).stdout

        def total(path: str) -> float:
            return sum(map(float, re.findall(rf"^/proc/{path}\s*([\d.]+)", text, re.MULTILINE)))

        return Usage(
            seconds=total("uptime:"),
            main_ms=total(f"{self.vswitchd}/task/{self.vswitchd}/schedstat:") / 1e6,
            vswitchd_ms=total(rf"{self.vswitchd}/task/\d+/schedstat:") / 1e6,
            server_ms=total(rf"{self.server}/task/\d+/schedstat:") / 1e6,
            wakeups=int(total(rf"{self.vswitchd}/task/\d+/status:voluntary_ctxt_switches:")),
        )

    def peak_mib(self) -> float:
        """The most memory that ovs-vswitchd has had resident."""
        status = self.guest.read(f"/proc/{self.vswitchd}/status")
        return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) / 1024
