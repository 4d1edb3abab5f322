"""Open vSwitch's own tests, and OVS-DPDK, with the whole userspace series applied."""

import re
import shutil
import subprocess
from collections import Counter
from functools import partial

import pytest

from virtfix.builds import kernel
from virtfix.builds import ovs as ovs_build
from virtfix.builds.rig import Recipe
from virtfix.core.paths import GUEST
from virtfix.patching import stack
from virtfix.vm import qemu
from virtfix.vm.machine import Machine
from virtfix.workloads.ovs import guest as ovs_guest
from virtfix.workloads.ovs import suite as ovs_suite

pytestmark = pytest.mark.nightly

LINUX = Recipe("linux-5.10")
KERNEL_GROUPS = [
    f"--keywords={group}"
    for group in ("datapath,ping", "interface", "slow-path", "conntrack,controller")
]
DPDK_DRIVERS = ("librte_mempool_ring.so.23", "librte_net_virtio.so.23")
PINGS = 20
#: Some tests of the database client fail about every other time on a busy host.
RECHECKS = 4


def patched(base):
    series = stack.all_series()["ovs/userspace"]
    return Recipe(base, tuple(sorted({patch.fix for patch in series.patches(base)})))


def assert_no_new_failure(run, logs, options):
    """What failed runs again by itself, as in upstream's RECHECK. Stock runs what always fails."""

    def still_failing(failures, recipe, name):
        if not failures:
            return []
        again = run(
            recipe=recipe, logs=logs / name, options=["-j1", *ovs_suite.selecting(failures)]
        )
        results = {outcome.title: outcome.result for outcome in again}
        return [failure for failure in failures if results[failure.title] == "FAILED"]

    outcomes = run(recipe=patched("ovs-3.5"), logs=logs / "patched", options=options)
    assert any(outcome.result == "ok" for outcome in outcomes)
    failures = ovs_suite.failed(outcomes)
    for attempt in range(RECHECKS):
        failures = still_failing(failures, patched("ovs-3.5"), f"again-{attempt}")
    assert still_failing(failures, Recipe("ovs-3.5"), "stock") == failures


def test_make_check(rig, tmp_path):
    assert_no_new_failure(partial(ovs_suite.check, rig), tmp_path, [])


def test_make_check_kernel(rig, tmp_path):
    assert_no_new_failure(
        partial(ovs_suite.check_kernel, rig, linux=LINUX), tmp_path, KERNEL_GROUPS
    )


@pytest.mark.parametrize(("base", "skipped"), [("linux-5.10", 2), ("linux-6.1", 0)])
def test_the_cases_that_our_patches_add_pass(rig, tmp_path, base, skipped):
    """Two need per-CPU dispatch, which Debian's 5.10 lacks."""
    diffs = b"".join(p.content.body for p in stack.all_series()["ovs/userspace"].patches("ovs-3.5"))
    titles = re.findall(r"(?m)^\+AT_SETUP\(\[(.+)\]\)", diffs.decode())
    options = ovs_suite.selecting([ovs_suite.Outcome(0, title, "") for title in titles])
    outcomes = ovs_suite.check_kernel(rig, patched("ovs-3.5"), Recipe(base), tmp_path, options)
    results = Counter(outcome.result for outcome in outcomes if outcome.title in titles)
    assert results == Counter(ok=len(titles) - skipped, skipped=skipped), outcomes


def with_libraries(build, folder):
    """The guest has no DPDK, so it gets the host's."""
    shutil.copytree(build.folder, folder)
    (folder / "lib").mkdir()
    drivers = [f"/usr/lib/x86_64-linux-gnu/{name}" for name in DPDK_DRIVERS]
    needed = subprocess.check_output(["ldd", *(folder / "bin").iterdir(), *drivers], text=True)
    for library in {*drivers, *re.findall(r"=> (/\S+)", needed)}:
        shutil.copy(library, folder / "lib")
    return ovs_build.OvsBuild(folder)


def test_dpdk_forwards_through_vhost_user(rig, tmp_path):
    built = ovs_build.build(rig, patched("ovs-3.1"), ["--with-dpdk=shared"])
    build = with_libraries(built, tmp_path / "dpdk")
    machine = Machine(
        kernel.build(rig, LINUX), memory_mib=2048, programs=(GUEST / "ovs-dpdk-pair",)
    )
    with qemu.boot(rig, ovs_guest.install(machine, build), tmp_path) as guest:
        guest.run("ovs-dpdk-pair", build.folder.name, timeout_s=900)
        guest.run("ip", "netns", "exec", "vm", "ping", "-A", "-c", PINGS, "-w", 200, "10.0.0.1")
        folder = f"/opt/virtfix/ovs/{build.folder.name}"
        ofctl = ("env", f"LD_LIBRARY_PATH={folder}/lib", f"{folder}/bin/ovs-ofctl")
        port = guest.run(*ofctl, "dump-ports", "unix:/run/host/br0.mgmt", "vhost0").stdout
    received, sent = map(int, re.findall(r"[rt]x pkts=(\d+)", port))
    assert min(received, sent) >= PINGS
