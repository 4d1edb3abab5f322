import pytest

from virtfix import kernel, kvmguest, qemu


def test_a_setting_ends_the_switching_of_xcr0(prove):
    prove("kvm-xcr0", headline=True)


@pytest.mark.nightly
@pytest.mark.parametrize(
    "name", ["kvm-cr0-wp", "kvm-xcr0", "kvm-ssbd", "kpti-cost", "ovs-halt-poll", "kvm-vmx-exits"]
)
def test_the_claims_about_counts_hold(prove, name):
    prove(name)


@pytest.mark.nightly
def test_ipis_still_arrive_once_each_on_the_slow_path(rig, tmp_path):
    """SVM has no APIC-write exits, but shares the decoding that the fast path was split from."""
    machine = kvmguest.machine(rig, kernel.build(rig, kvmguest.PATCHED))
    with qemu.boot(rig, machine, tmp_path) as guest:
        kvmguest.load(guest)
        for workload in ("ipis", "broadcasts"):
            outcome = kvmguest.run(guest, workload, 100, count=["kvm_apic_send_ipi"])
            assert (outcome.counts, outcome.other_errors) == ([100], 0)
