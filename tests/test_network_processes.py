"""Real processes and real TLS."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import close

JOBS = ["plain:0", "plain:2", "secure:2", "distributed:2", "record:2"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    command = [sys.executable, Path(__file__).with_name("site_program.py"), tmp_path_factory.mktemp("sites"), *JOBS]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return dict(zip(JOBS, json.loads(result.stdout), strict=True))


def test_a_seeded_run_gives_the_simulated_model(runs):
    run = runs["plain:0"]
    close(torch.tensor(run["weights"]), run["simulated"])
    assert all(site["weights"] == run["weights"] for site in run["sites"])


@pytest.mark.parametrize("job", JOBS[1:])
def test_a_run_finishes_although_sites_and_the_coordinator_are_killed_in_mid_round(job, runs):
    run = runs[job]
    assert run["kills"] == {"coordinator": 2, "ant": 2, "bee": 2}
    assert all(site["weights"] == run["weights"] for site in run["sites"])
    assert run["aborted"] < run["rounds"]
    if job.startswith(("plain", "secure")):
        assert run["rounds"] == 8
    else:
        # Each crash of the coordinator costs the round that it had charged.
        assert (run["rounds"], run["charged"]) == (6, 8)
        assert all(0 < site["epsilon"] <= run["epsilon"] <= 5 for site in run["sites"])
