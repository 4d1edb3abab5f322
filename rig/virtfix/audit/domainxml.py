"""libvirt's domain XML, with the line of each element."""

from typing import TextIO
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from virtfix.audit import qemuline
from virtfix.audit.domain import Controller, Domain, Switch, number
from virtfix.audit.lines import Line, Unreadable

MAX_XML_MIB = 2
_QEMU = "{http://libvirt.org/schemas/domain/qemu/1.0}"
_VIRTIO_MODELS = ("virtio-scsi", "virtio-transitional", "virtio-non-transitional")
_QUOTED_CHARS = 300

Lines = dict[Element, Line]


def read(name: str, stream: TextIO) -> list[Domain]:
    """The domain of a definition or of a status file. Any other XML has none."""
    text = stream.read((MAX_XML_MIB << 20) + 1)
    if len(text) > MAX_XML_MIB << 20:
        raise Unreadable(f"it is over the limit of {MAX_XML_MIB} MiB for domain XML")
    if not text.strip():
        raise Unreadable("it is empty")
    top, lines = _parse(name, text)
    root = top if top.tag == "domain" else top.find("domain")
    if root is None or top.tag not in ("domain", "domstatus"):
        return []
    domain = Domain(root.findtext("name", "").strip() or name, lines[root], number(top.get("pid")))
    domain.vcpus = number(root.findtext("vcpu")) or 1
    domain.x86_kvm = root.get("type", "kvm").lower() == "kvm"
    if (system := root.find("os/type")) is not None:
        domain.machine, domain.machine_type = lines[system], system.get("machine", "")
        domain.x86_kvm &= system.get("arch", "x86_64") in ("x86_64", "i686")
    for element in root.iterfind("metadata//{*}os[@id]"):
        domain.windows = Switch("microsoft.com" in element.attrib["id"], lines[element])
    _read_cpu(domain, root, lines)
    _read_controllers(domain, root, lines)
    extra = root.iterfind(f"{_QEMU}commandline/{_QEMU}arg")
    qemuline.apply(domain, [(arg.get("value", ""), lines[arg]) for arg in extra])
    return [domain]


def _parse(name: str, text: str) -> tuple[Element, Lines]:
    builder, parser = TreeBuilder(), expat.ParserCreate(namespace_separator="}")
    body = text.lstrip()
    skipped = text[: len(text) - len(body)].count("\n")
    quoted = [each.strip()[:_QUOTED_CHARS] for each in body.split("\n")]
    lines: Lines = {}

    def start(tag: str, attributes: dict[str, str]) -> None:
        element = builder.start("{" + tag if "}" in tag else tag, attributes)
        at = min(parser.CurrentLineNumber, len(quoted))
        lines[element] = Line(name, at + skipped, quoted[at - 1])

    def refuse_doctype(*_: object) -> None:
        raise Unreadable("it has a DOCTYPE, which libvirt never writes")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda tag: builder.end("{" + tag if "}" in tag else tag)
    parser.CharacterDataHandler = builder.data
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(body, True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise Unreadable(f"line {error.lineno + skipped} is not XML: {cause}") from None
    return builder.close(), lines


def _read_cpu(domain: Domain, root: Element, lines: Lines) -> None:
    if (cpu := root.find("cpu")) is not None:
        domain.cpu = lines[cpu]
        if cpu.get("mode", "custom") != "custom":
            domain.cpu_model = "host"
        elif (model := cpu.find("model")) is not None and model.text:
            domain.cpu, domain.cpu_model = lines[model], model.text.strip().lower()
    for feature in root.iterfind("cpu/feature[@name]"):
        on = feature.get("policy") not in ("disable", "forbid")
        domain.set_feature(feature.attrib["name"], on, lines[feature])
    for hyperv in root.iterfind("features/hyperv[@mode='passthrough']"):
        domain.set_feature("hv-passthrough", True, lines[hyperv])
    for feature in root.iterfind("features/hyperv/*"):
        domain.set_feature(f"hv-{feature.tag}", feature.get("state") == "on", lines[feature])


def _read_controllers(domain: Domain, root: Element, lines: Lines) -> None:
    for element in root.iterfind("devices/controller[@type='scsi']"):
        if element.get("model") not in _VIRTIO_MODELS:
            continue
        driver = next(element.iterfind("driver"), element)
        properties = {
            "driver": "virtio-scsi-pci",
            "id": next(element.iterfind("alias"), element).get("name")
            or f"scsi{element.get('index', 0)}",
            "num-queues": driver.get("queues", ""),
            "max-sectors": driver.get("max_sectors", ""),
        }
        domain.controllers.append(
            Controller(lines[driver], {k: v for k, v in properties.items() if v})
        )
    for element in root.iterfind("devices/hostdev[@type='scsi_host']"):
        domain.controllers.append(Controller(lines[element], {"driver": "vhost-scsi-pci"}))
    for device in root.iterfind(f"{_QEMU}override/{_QEMU}device[@alias]"):
        for each in device.iterfind(f".//{_QEMU}property[@name]"):
            domain.set_device_property(
                device.attrib["alias"], each.attrib["name"], each.get("value", "")
            )
