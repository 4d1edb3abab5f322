"""Each remedy is applied in the words that the finding prints, and the finding must go."""
# ruff: noqa: E501 - a row for each remedy

import re
import tomllib

import pytest

from audit_samples import (
    CLOCKSOURCE,
    COVERAGE,
    CPUS,
    CURED,
    DMESG,
    INTEL,
    OVS_LOG,
    OVS_SHOW,
    OVS_STATUS,
    PS,
    SICK,
    VCPU_STATUS,
    VULNERABILITIES,
    XML,
    boot,
    findings,
    status,
    trie,
    write,
)
from virtfix.audit.rule import all_rules
from virtfix.core.paths import ROOT

UNAME = "sos_commands/kernel/uname_-a"
BYPASS = f"{VULNERABILITIES}/spec_store_bypass"
NEW_KERNEL = {UNAME: "Linux node1 6.4.0 #1\n", DMESG: None, f"{INTEL}/ept": "Y\n"}


def options(old, new):
    """`new` has {} for the remedy's words."""
    return lambda words: {PS: SICK[PS].replace(old, new.format(words))}


def files(changes):
    return lambda words: {
        name: text and text.replace("{}", words) for name, text in changes.items()
    }


def same_as_cured(*names):
    return lambda _: {name: CURED[name] for name in names}


#: The rule, its remedy's words, and what they change. Then what the host needs beforehand.
ON_A_HOST = [
    ("hv-apicv", "hv-avic", options("hv_synic", "hv_synic,{}"), NEW_KERNEL),
    ("hv-timers", "hv-time,hv-vpindex,hv-synic,hv-stimer", options("hv_time", "{}"), {}),
    ("guest-pcid", "+pcid,+invpcid", options("Broadwell,hv_time,hv_synic,md-clear,-pcid", "kvm64,hv_time,{}"), {}),
    ("guest-pcid", "Haswell-noTSX-IBRS", options("Broadwell,hv_time,hv_synic,md-clear,-pcid", "{},hv_time"), {}),
    ("windows-mitigations", "Broadwell-noTSX-IBRS", options("Broadwell,hv_time,hv_synic,md-clear", "{},hv_time"), {}),
    ("xcr0-mismatch", "+mpx,+pku", options("-pcid", "{}"), {}),
    ("xcr0-mismatch", "clearcpuid=302,515", files({DMESG: boot("5.10.0-32-amd64", 0xE7, "{}"), "proc/cmdline": "{}"}), {}),
    ("scsi-single-queue", "num_queues=", options("id=scsi0", "{}8"), {}),
    ("vioscsi-limits", "virtqueue_size=1024,seg_max_adjust=on", options("id=scsi0", "{}"), {}),
    ("viostor-limits", "queue-size=256,packed=off", options("queue-size=1024", "{}"), {}),
    ("emulated-guest", "-accel kvm", options(",accel=kvm", " {}"), {PS: SICK[PS].replace("=kvm", "=tcg")}),
    ("slow-clocksource", "tsc", files({CLOCKSOURCE: "{}"}), {}),
    ("freeze-on-smi", "/sys/devices/cpu/freeze_on_smi", lambda path: {path[1:]: "0"}, {}),
    ("shadow-paging-kpti", "ept=1", same_as_cured(f"{INTEL}/ept"), {}),
    ("seccomp-ssbd", "spec_store_bypass_disable=prctl spectre_v2_user=prctl", files({"proc/cmdline": "{}", BYPASS: CURED[BYPASS]}), {}),
    ("cr0-wp", "from 6.4", files(NEW_KERNEL), {}),
    ("cr0-wp", "--only cr0-wp", same_as_cured("proc/kallsyms", f"{INTEL}/ept"), {}),
    ("eibrs-intercept", "--only eibrs-intercept", same_as_cured(f"{INTEL}/spec_ctrl_max_writes"), {}),
    ("split-lock", "kernel.split_lock_mitigate=0", lambda it: {"proc/sys/" + it[:-2].replace(".", "/"): it[-1]}, {}),
    ("split-lock", "split_lock_detect=off", files({"proc/cmdline": "ro quiet {}"}), {}),
    ("cpu-governor", "performance", files({f"{CPUS}/cpu0/cpufreq/scaling_governor": "{}"}), {}),
    ("ovs-upcall-herd", "from 2.16 on a kernel from 5.15", files(NEW_KERNEL | {OVS_LOG: None}), {}),
    ("ovs-upcall-herd", "virtfix apply ovs", same_as_cured(COVERAGE), {}),
    ("ovs-link-stats", "virtfix apply ovs", same_as_cured(COVERAGE), {}),
    ("ovs-route-table", "3.5", files({OVS_SHOW: 'ovs_version: "{}.0"', "proc/net/fib_triestat": trie(9, t77=900_000)}), {}),
    ("ovs-route-table", "--only partial-routes", files({COVERAGE: SICK[COVERAGE] + "route_table_on_demand 0.0/sec 0.000/sec 0.0003/sec total: 1\n"}), {}),
    ("ovs-on-vcpu-cores", "CPUAffinity=", same_as_cured(OVS_STATUS), {}),
]  # fmt: skip


@pytest.fixture
def finding(virtfix, tmp_path_factory):
    def run(rule, report):
        return findings(virtfix("audit", write(tmp_path_factory.mktemp("host"), report), "--json"))[
            rule
        ]

    return run


@pytest.mark.parametrize(
    ("rule", "words", "change", "setting"), ON_A_HOST, ids=[c[0] for c in ON_A_HOST]
)
def test_on_a_host(finding, rule, words, change, setting):
    before = finding(rule, SICK | setting)
    assert before["state"] in ("affected", "likely") and words in before["remedy"]
    assert finding(rule, SICK | setting | change(words))["state"] == "ok"


def test_every_rule_has_such_a_test():
    assert {case[0] for case in ON_A_HOST} == {*all_rules()}


DISK = "<disk><target bus='virtio'/><driver queue_size='1024'/></disk><disk><target bus='scsi'/></disk>"
SICK_XML = XML.replace("<devices>", f"<devices>{DISK}")
CONF = (
    "cores: 4\nhotplug: cpu\nkvm: 0\nostype: win10\nscsi0: a:b,size=9G\nscsihw: virtio-scsi-pci\n"
)
IN_A_DEFINITION = [
    ("hv-apicv", SICK_XML, {"<avic state='on'/>": ("</hyperv>", "{}</hyperv>")}),
    ("hv-timers", SICK_XML, {"<vpindex state='on'/><synic state='on'/><stimer state='on'/>": ("<synic state='on'/>", "{}")}),
    ("scsi-single-queue", SICK_XML, {"<driver queues='N'/>": ("'virtio-scsi'/>", "'virtio-scsi'>{}</controller>")}),
    ("viostor-limits", SICK_XML, {"<driver queue_size='256' packed='off'/>": ("<driver queue_size='1024'/>", "{}")}),
    ("emulated-guest", XML.replace("'kvm'", "'qemu'"), {"<domain type='kvm'>": ("<domain type='qemu'>", "{}")}),
    ("emulated-guest", CONF, {"kvm: 1": ("kvm: 0", "{}")}),
    ("scsi-single-queue", CONF, {"scsihw: virtio-scsi-single": ("scsihw: virtio-scsi-pci", "{}"), "queues=N": ("size=9G", "{}")}),
]  # fmt: skip


@pytest.mark.parametrize(
    ("rule", "text", "edits"), IN_A_DEFINITION, ids=[c[0] for c in IN_A_DEFINITION]
)
def test_in_a_definition(finding, rule, text, edits):
    host = {"uname": "6.1.0\n"}
    before = finding(rule, host | {"guest.txt": text})
    assert before["state"] in ("affected", "likely")
    for words, (old, new) in edits.items():
        assert words in before["remedy"]
        text = text.replace(old, new.format(words.replace("N", "4")))
    assert finding(rule, host | {"guest.txt": text})["state"] == "ok"


CORES = {f"{CPUS}/cpu{n}/topology/thread_siblings_list": f"{n},{n + 4}" for n in range(4)}


def test_the_drop_in_that_is_written_for_a_host_cures_it(virtfix, finding, tmp_path):
    result = virtfix("audit", write(tmp_path / "before", SICK | CORES), "--drop-in")
    assert result.stdout.endswith("\nCPUAffinity=\nCPUAffinity=0-1,3-5,7\n")
    folder = "etc/systemd/system/ovs-vswitchd.service.d"
    stopped = SICK | CORES | {OVS_STATUS: None, f"{folder}/a.conf": "[Service]\nCPUAffinity=2\n"}
    assert finding("ovs-on-vcpu-cores", stopped)["state"] == "likely"
    assert (
        finding("ovs-on-vcpu-cores", stopped | {f"{folder}/b.conf": result.stdout})["state"] == "ok"
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({OVS_STATUS: None}, "running ovs-vswitchd is missing"),
        (dict.fromkeys(CORES), "topology"),
        ({OVS_STATUS: status("ovs-vswitchd", "1-2,5-6")}, "Fewer than two"),
        ({VCPU_STATUS: status("CPU 0/KVM", "0-7")}, "No vCPU is pinned"),
        ({VCPU_STATUS: None}, "not known for every guest"),
    ],
)
def test_no_drop_in_is_guessed(virtfix, tmp_path, changes, cause):
    result = virtfix("audit", write(tmp_path, SICK | CORES | changes), "--drop-in")
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_no_drop_in_serves_two_hosts(virtfix, tmp_path):
    reports = [write(tmp_path / name, SICK | CORES) for name in ("one", "two")]
    result = virtfix("audit", *reports, "--drop-in")
    assert (result.exit_code, "only one host" in result.stderr) == (2, True)


def test_the_affinity_that_is_worked_out_for_a_host_cures_it(finding):
    cpus = re.search(r"CPUAffinity=(\S+)", finding("ovs-on-vcpu-cores", SICK | CORES)["reason"])[1]
    assert cpus == "0-1,3-5,7"
    cured = SICK | CORES | {OVS_STATUS: status("ovs-vswitchd", cpus)}
    assert finding("ovs-on-vcpu-cores", cured)["state"] == "ok"


@pytest.mark.parametrize(
    ("rule", "conditions"),
    [
        ("hv-apicv", ["QEMU 6.2", "libvirt 8.10", "without APICv or AVIC"]),
        ("scsi-single-queue", ["1150", "hang under load"]),
        ("vioscsi-limits", ["1150", "crash dump"]),
    ],
)
def test_a_remedy_that_can_do_harm_says_when(rule, conditions):
    assert [each for each in conditions if each not in all_rules()[rule].remedy] == []


def test_the_fixes_that_remedies_name_exist():
    remedies = " ".join(rule.remedy for rule in all_rules().values())
    named = re.findall(r"virtfix apply (\S+) TREE --(?:only|with) ([\w-]+)", remedies)
    assert named
    for folder, fix in named:
        assert fix in tomllib.loads((ROOT / folder / "stack.toml").read_text())["fixes"]
