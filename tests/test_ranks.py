"""Real processes on loopback give one process's results, and never hang."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import LOOPBACK, close, find_free_port

from feddl_torch.federation.ranks import split_by_work

EXAMPLE = Path(__file__).parents[1] / "examples" / "mnist_dp" / "train.py"
PROGRAM = Path(__file__).with_name("rank_program.py")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Two ranks and one lone process. No launcher watches the ranks, so they must end by themselves."""
    together, alone = tmp_path_factory.mktemp("together"), tmp_path_factory.mktemp("alone")
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_port(),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_RUN_ID": "test",
    }
    starts = [(together, shared | {"RANK": "0"}), (together, shared | {"RANK": "1"}), (alone, {})]
    processes = [
        subprocess.Popen([sys.executable, PROGRAM, folder], env=LOOPBACK | extra, stderr=subprocess.PIPE, text=True)
        for folder, extra in starts
    ]
    try:
        errors = [process.communicate(timeout=180)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    files = [together / "0.json", together / "1.json", alone / "0.json"]
    assert all(map(Path.exists, files)), "\n".join(errors)
    leader, follower, lone = (json.loads(file.read_text()) for file in files)
    return SimpleNamespace(leader=leader, follower=follower, lone=lone, error=errors[0], status=processes[0].returncode)


@pytest.mark.parametrize(
    "case",
    [
        "fedavg",
        "rule",
        "one client",
        "client clipping",
        "aggregate clipping",
        "large cohort",
        "local",
        "local rule",
        "distributed",
        "record",
        "aborts",
        "resumed",
        "figures",
        "local figures",
        "record figures",
        "secure figures",
        "correlated",
    ],
)
def test_two_ranks_give_one_ranks_model_and_epsilon(job, case):
    expected = job.lone[case]
    for found in (job.leader[case], job.follower[case]):
        close(torch.tensor(found["state"]), expected["state"])
        assert (found["epsilon"], found["aborted"]) == (expected["epsilon"], expected["aborted"])
        assert found["metrics"] == pytest.approx(expected["metrics"], rel=1e-5)
    assert job.leader[case]["diagnostics"] == pytest.approx(expected["diagnostics"], rel=1e-5)


def test_ranks_agree_on_an_abort_and_refuse_real_masks(job):
    assert set(job.follower["aborts"]["aborted"]) == {True, False}
    assert "masks=False" in job.leader["masks"]


def test_only_the_leader_has_the_key_of_correlated_noise(job):
    assert job.leader["keyed"][0] == job.follower["keyed"][0] != job.lone["keyed"][0]
    assert (job.leader["keyed"][1], job.follower["keyed"][1]) == (True, False)


def test_secret_noise_is_drawn_once_for_all_ranks(job):
    assert job.leader["secret noise"] == job.follower["secret noise"] != job.lone["secret noise"]


@pytest.mark.parametrize(
    ("case", "own", "cause"),
    [("bad client", "ClientError", "client 1"), ("bad evaluation", "ZeroDivisionError", "zero")],
)
def test_an_error_on_one_rank_reaches_all_and_leaves_every_model_as_it_was(job, case, own, cause):
    assert (job.leader[case][0], job.follower[case][0]) == ("WorkerError", own)
    assert f"rank 1 failed with {own}" in job.leader[case][1]
    assert cause in job.leader[case][1]
    assert job.leader[case][2] == job.follower[case][2] == [0, 0]


def test_ranks_with_different_settings_are_refused_unless_they_train_alone(job):
    assert all("sessions differ" in rank["different settings"][1] for rank in (job.leader, job.follower))
    assert (job.leader["alone"], job.follower["alone"]) == ([1, [0, 1], True], [1, [1, 1], True])


def test_a_lost_worker_ends_the_job_with_a_clear_error(job):
    assert job.status == 1
    assert "WorkerError: a worker was lost" in job.error


def test_a_cohort_is_split_by_examples():
    assert split_by_work({7: 10, 3: 60, 5: 20, 9: 30}, 2) == [[3], [9, 5, 7]]


def test_the_example_runs_under_torchrun_and_reports_once(tmp_path):
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, EXAMPLE, "--rounds", "2"]
    result = subprocess.run(command, cwd=tmp_path, env=LOOPBACK, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Privacy report: epsilon = 4 ") == result.stderr.count("round 2/2") == 1
    assert len(list(tmp_path.glob("runs/*"))) == 1
