"""A guest as the rules see it, whether it was read from XML or from a command line."""

from dataclasses import dataclass, field

from virtfix.audit.lines import Line

OFF = ("off", "no", "false", "n")
_ALIASES = {"hv-apicv": "hv-avic"}


@dataclass(frozen=True, slots=True)
class Switch:
    on: bool
    line: Line


@dataclass(frozen=True)
class Controller:
    """A virtio SCSI controller."""

    line: Line
    #: QEMU's properties, `driver` and `id` among them, with dashes for underscores.
    properties: dict[str, str]

    @property
    def vhost(self) -> bool:
        """Its queues are served outside QEMU, by vhost-scsi or a vhost-user back end."""
        return self.properties["driver"].startswith("vhost")

    def number(self, name: str) -> int | None:
        """None stands for QEMU's default."""
        return number(self.properties.get(name))


@dataclass
class Domain:
    name: str
    #: Where its definition starts.
    line: Line
    pid: int | None = None
    #: False for an emulated guest, and for other architectures.
    x86_kvm: bool = True
    #: Its log ends with a shutdown.
    stopped: bool = False
    vcpus: int = 1
    machine: Line | None = None
    machine_type: str = ""
    cpu: Line | None = None
    #: In lower case. "host" is any CPU that follows the host's.
    cpu_model: str = "qemu64"
    features: dict[str, Switch] = field(default_factory=dict)
    #: Unknown in XML, where libvirt decides.
    sandbox: Switch | None = None
    #: What the definition itself says about the operating system.
    windows: Switch | None = None
    controllers: list[Controller] = field(default_factory=list)

    def set_feature(self, name: str, on: bool, line: Line) -> None:
        name = name.strip().lower().replace("_", "-")
        self.features[_ALIASES.get(name, name)] = Switch(on, line)

    def set_device_property(self, device_id: str, name: str, value: str) -> None:
        for controller in self.controllers:
            if controller.properties.get("id") == device_id:
                controller.properties[name.replace("_", "-")] = value

    def enabled(self, feature: str) -> Line | None:
        """The line that turns a feature on by name."""
        switch = self.features.get(feature)
        return switch.line if switch and switch.on else None

    @property
    def runs_windows(self) -> Switch | None:
        """As the definition says, or as Hyper-V enlightenments suggest."""
        hyperv = (each for name, each in self.features.items() if name[:3] == "hv-" and each.on)
        return self.windows or next(hyperv, None)

    @property
    def cpu_line(self) -> Line:
        return self.cpu or self.line


def number(text: str | None) -> int | None:
    """A device property, in decimal or hexadecimal. None if it is absent or automatic."""
    try:
        value = int(text or "", 16 if "x" in (text or "").lower() else 10)
    except ValueError:
        return None
    return value if 0 <= value < 0xFFFFFFFF else None
