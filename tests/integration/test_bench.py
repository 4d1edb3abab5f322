"""Regression jobs in real guests."""

import subprocess
import sys

import pytest

from virtfix import results

VIRTFIX = (sys.executable, "-m", "virtfix")


@pytest.mark.nightly
def test_two_workers_share_a_matrix_and_their_results_merge(virtfix, tmp_path):
    job = ("bench", "scsi-large-io", "--case", "read-1024k", "--case", "ring-64", "--boots", "1")
    sides = ("--old", "patched", "--new", "stock")
    parts = [tmp_path / "1", tmp_path / "2"]
    workers = [
        subprocess.Popen([*VIRTFIX, *job, *sides, "--shard", f"{part.name}/2", "--out", part])
        for part in parts
    ]
    assert {worker.wait() for worker in workers} <= {1, 3}
    assert virtfix("merge", *parts, "--out", tmp_path / "all").exit_code == 1
    (scenario,) = results.load(tmp_path / "all").scenarios
    changes = {(each.case, each.metric): each.change for each in scenario.comparisons}
    assert changes["ring-64", "chain_violations"] == "regressed"
    assert changes["read-1024k", "chain_violations"] == "unchanged"
    assert changes["read-1024k", "throughput_mib_s"] == "inconclusive"
