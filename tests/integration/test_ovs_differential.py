"""Patched Open vSwitch against stock in long random runs, and faults planted for it to find."""

from dataclasses import replace

import pytest

from virtfix.measure import runner
from virtfix.measure.scenario import Variant
from virtfix.measure.selection import Selection
from virtfix.scenarios.ovs_differential import SCENARIO


def sample(result, metric):
    return result.variants[0].cases[0].metrics[metric].samples[0]


def test_a_short_run_shows_no_difference(prove):
    result = prove("ovs-differential", variants=["patched"], settings={"steps": "60"})
    assert sample(result, "steps") == 60


@pytest.mark.nightly
@pytest.mark.parametrize("base", ["ovs-3.5", "ovs-3.1", "ovs-4.0"])
def test_a_long_run_shows_no_difference(prove, base):
    settings = {"steps": "2000"}
    result = prove("ovs-differential", variants=["patched"], bases=[base], settings=settings)
    assert sample(result, "steps") == 2000


@pytest.mark.nightly
@pytest.mark.parametrize("base", ["ovs-3.5", "ovs-3.1", "ovs-4.0"])
def test_a_host_with_many_routes_shows_no_difference(prove, base):
    settings = {"steps": "800", "many_routes": "true"}
    result = prove("ovs-differential", variants=["patched"], bases=[base], settings=settings)
    assert sample(result, "steps") == 800


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("fault", "episode", "aspect", "cause"),
    [
        ("route", 1, "route", "ip route"),
        ("mtu", 18, "link", "mtu"),
        ("policing", 28, "qdisc", "ingress_policing"),
        ("mirror", 35, "packets", "Mirror"),
        ("collector", 36, "socket", "NetFlow"),
    ],
)
def test_a_planted_fault_is_found_and_shrunk(rig, tmp_path, fault, episode, aspect, cause):
    linux, ovs = SCENARIO.variant("stock").recipes
    faulty = replace(ovs, fixtures=("ovs/fixtures/planted-faults.patch",))
    scenario = replace(
        SCENARIO,
        variants=(Variant("patched", "Stock with a planted fault", (linux, faulty)),),
        # The kernel hands a word that it does not know to its first process, as a variable.
        machine=lambda trial: replace(
            SCENARIO.machine(trial), kernel_args=(f"OVS_PLANTED={fault}",)
        ),
    )
    # Episodes are independent, so starting at one that shows the fault only saves time.
    selection = Selection(settings={"steps": "2000", "first_episode": str(episode)})

    result = runner.prove(rig, scenario, selection, tmp_path)

    assert result.verdict == "fail", result.reason
    (script,) = tmp_path.rglob("difference-*.sh")
    header, commands = script.read_text().split("\nprepare\n")
    assert f"#   {aspect}: " in header
    assert cause in commands
    assert commands.count("; sleep 1") <= 12
