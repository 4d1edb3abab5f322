"""The upcall scenarios and their claims, as `virtfix prove` runs them."""

import pytest

SHORT = {"gap_ms": "40"}


def test_the_herd_and_both_cures(prove):
    prove("ovs-upcall", variants=("stock", "userspace", "kernel"), settings=SHORT)


@pytest.mark.nightly
def test_all_variants(prove):
    prove("ovs-upcall")


@pytest.mark.nightly
@pytest.mark.parametrize("base", ["ovs-3.1", "ovs-4.0"])
def test_other_releases(prove, base):
    prove("ovs-upcall", variants=("stock", "userspace", "kernel"), bases=(base,), settings=SHORT)


@pytest.mark.nightly
def test_flood(prove):
    prove("ovs-upcall-flood")
