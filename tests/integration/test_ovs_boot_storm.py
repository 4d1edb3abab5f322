import pytest

from virtfix import flamegraph


def figure(result, variant, metric):
    return result.variant(variant).cases[0].metrics[metric].samples[0]


def test_a_small_storm_shows_the_fault_and_its_cure(prove):
    """On Debian's kernels, which need no build."""
    settings = {"ports": "40", "client": "rpc", "times": "no", "profile": "no"}
    result = prove("ovs-boot-storm", variants=["upstream", "userspace"], settings=settings)
    assert figure(result, "upstream", "idle_requests_per_interval") >= 2 * 40
    assert figure(result, "upstream", "inet6_stats_sums_per_port") > 10


@pytest.mark.nightly
def test_the_database_follows_the_kernel(prove):
    prove("ovs-link-events", variants=["patched"])


@pytest.mark.nightly
def test_the_400th_port_takes_no_more_requests_than_the_100th(prove):
    result = prove("ovs-boot-storm", variants=["patched"], cases=["100-ports", "400-ports"])
    assert sum(claim.relative for claim in result.claims) == 2


@pytest.mark.nightly
def test_a_profile_leaves_flame_graphs(prove, tmp_path):
    result = prove("ovs-boot-storm", headline=True, settings={"ports": "20"})
    assert 0 < figure(result, "stock", "bridge_run_share") < 1
    folder = tmp_path / result.variant("patched").cases[0].artifacts[0]
    assert {path.name for path in folder.glob("*.svg")} == {"flamegraph.svg", "difference.svg"}
    stacks = flamegraph.read_folded(folder / "stacks.folded")
    assert "revalidator" in {stack.partition(";")[0] for stack in stacks}


@pytest.mark.nightly
@pytest.mark.parametrize(("base", "seed"), [("ovs-3.1", "2"), ("ovs-4.0", "3")])
def test_the_database_follows_the_kernel_on_the_other_bases(prove, base, seed):
    prove("ovs-link-events", variants=["patched"], bases=[base], settings={"seed": seed})


@pytest.mark.nightly
def test_the_database_follows_linux_7_2(prove):
    prove("ovs-link-events", variants=["patched-7.2"])


@pytest.mark.nightly
def test_the_patched_kernel_sums_ipv6_counters_rightly(prove):
    prove("link-request-cost", variants=["kernel"], cases=["32-cpus"])
