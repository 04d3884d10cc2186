"""The `feddl` command and the example, run as users run them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from planted_faults import no_clipping
from safetensors.torch import load_file

import feddl_torch as fdl

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "mnist_dp" / "train.py")
HOSPITALS = str(Path(__file__).parents[1] / "examples" / "hospitals" / "train.py")


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Run a command line in an empty folder, and give its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        program, *arguments = line.split()
        monkeypatch.setattr(sys, "argv", [program, *arguments])
        status = 0
        try:
            if program == "feddl":
                runpy.run_module("feddl_torch", run_name="__main__")
            else:
                runpy.run_path(HOSPITALS if program == "hospitals" else EXAMPLE, run_name="__main__")
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


PLAN = "feddl plan --population 1000 --clients-per-round 100 --rounds 100"
AUDIT = "feddl audit --population 100 --rounds 2"


def test_plan_gives_the_epsilon_for_a_noise_level(run):
    status, output = run(f"{PLAN} --noise-multiplier 0.5")
    assert status == 0
    assert re.search(r"epsilon +35\.23\n", output)


def test_plan_gives_a_multiplier_that_keeps_the_budget_as_printed(run):
    _, output = run(f"{PLAN} --epsilon 3")
    accountant = fdl.RDPAccountant()
    accountant.step(noise_multiplier=float(re.search(r"multiplier +(\S+)", output)[1]), sample_rate=0.1, steps=100)
    assert 2.99 < accountant.epsilon(1e-5) <= 3


@pytest.mark.filterwarnings("default:delta=")
@pytest.mark.parametrize(
    ("options", "unit"), [("--delta 0.5", "client's data"), ("--delta 1e-4 --parameters 10 --rows 100", "record")]
)
def test_plan_warns_of_a_delta_that_protects_nobody(run, options, unit):
    status, output = run(f"{PLAN} --epsilon 1 {options}")
    assert (status, output.count(f"would allow publishing a whole {unit}")) == (0, 1)


def test_audit_passes_only_when_it_could_have_refuted_the_claim_and_did_not(run):
    line = f"{AUDIT} --epsilon 1 --canaries 400 --seed 0"
    status, output = run(line)
    assert (status, output.splitlines()[0]) == (
        0,
        "Privacy audit of the claim epsilon = 1 at delta = 1e-05: not refuted",
    )
    with no_clipping():
        status, output = run(line)
    assert status == 3
    assert "REFUTED" in output
    assert run(f"{AUDIT} --epsilon 1 --canaries 8 --seed 0")[0] == 4


@pytest.mark.parametrize(
    ("options", "privacy", "keywords"),
    [
        (
            "--epsilon 2 --delta 1e-4 --clip aggregate --sampling rotate --per-tensor --hosvd --clients-per-round 7",
            fdl.CentralDP(
                clip_norm=1.0,
                epsilon=2,
                delta=1e-4,
                clip="aggregate",
                sampling="rotate",
                per_tensor=True,
                hosvd=fdl.HOSVD(),
            ),
            {"clients_per_round": 7},
        ),
        (
            "--mode local --noise-std 3 --clip-norm 2 --adjacency zero --secure-aggregation",
            fdl.LocalDP(clip_norm=2.0, noise_std=3.0, adjacency="zero"),
            {"secure_aggregation": fdl.SecureAggregation()},
        ),
        (
            "--mode distributed --epsilon 1 --confidence 0.99 --canaries 50 --seed 4",
            fdl.DistributedDP(clip_norm=1.0, epsilon=1.0),
            {"confidence": 0.99, "canaries": 50, "seed": 4},
        ),
        (
            "--mode record --noise-multiplier 2 --rows 30 --batch-size 5 --epochs 2",
            fdl.RecordDP(clip_norm=1.0, noise_multiplier=2.0),
            {"rows": 30, "batch_size": 5, "epochs": 2},
        ),
    ],
)
def test_audit_passes_on_every_option(run, options, privacy, keywords):
    with mock.patch("feddl_torch.auditing.audit", return_value=mock.Mock(refuted=False, inconclusive=False)) as audit:
        assert run(f"{AUDIT} {options}")[0] == 0
    assert audit.call_args.args == (privacy,)
    assert audit.call_args.kwargs.items() >= ({"population": 100, "rounds": 2} | keywords).items()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (PLAN, "exactly one"),
        (f"{PLAN} --epsilon 1 --noise-multiplier 1", "exactly one"),
        (f"{PLAN} --epsilon nan", "epsilon must be"),
        (f"{PLAN} --epsilon 1 --delta 2", "delta must be"),
        ("feddl plan --population 10 --clients-per-round 11 --rounds 1 --epsilon 1", "--clients-per-round must be"),
        (f"{PLAN} --epsilon 1 --parameters 0", "parameters must be"),
        (f"{PLAN} --epsilon 1 --rows 10", "needs --parameters"),
        (f"{PLAN} --epsilon 1 --parameters 10 --batch-size 4", "needs --rows"),
        (f"{PLAN} --epsilon 1 --parameters 10 --rows 4 --epochs 0", "epochs must be"),
        (f"{PLAN} --noise-multiplier 0 --parameters 10", "cannot be compared"),
        (AUDIT, "exactly one of --epsilon, --noise-multiplier and --noise-std;"),
        (f"{AUDIT} --epsilon 1 --clients-per-round 101", "--clients-per-round=101 is more than"),
        (f"{AUDIT} --epsilon 1 --batch-size 4", "--batch-size and --epochs matter"),
        (f"{AUDIT} --epsilon 1 --clip-norm 0", "--clip-norm must be"),
        (f"{AUDIT} --epsilon 1 --mode local --per-tensor", "--per-tensor does not apply to --mode local"),
        (f"{AUDIT} --epsilon 1 --mode record", "needs --rows"),
        (f"{AUDIT} --epsilon 1 --clip all", "clip must be"),
        ("feddl demo --device cuda:99", "is missing"),
        ("train.py --epsilon -1", "epsilon must be"),
        ("train.py --clients 10 --clients-per-round 11", "more than the 10 clients"),
        ("train.py --no-dp --epsilon 1", "choose one"),
        ("train.py --dp-c 1 --hosvd", "choose one"),
        ("train.py --dp-noise-std nan", "noiseStd must be"),
        ("train.py --data-dir somewhere", "needs --dataset"),
    ],
)
def test_bad_options_end_with_one_line_and_leave_nothing(run, line, message, tmp_path):
    status, output = run(line)
    assert re.fullmatch(f"Error: .*{message}.*", status)
    assert not output
    assert not list(tmp_path.iterdir())


def test_the_main_job_learns_privately_and_saves_its_results(run, tmp_path):
    status, output = run("train.py --rounds 25")
    assert status == 0
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) > 70
    assert "round 25/25" in output
    (folder,) = (tmp_path / "runs").iterdir()
    fdl.models.mnist_cnn().load_state_dict(load_file(folder / "model.safetensors"))
    assert (folder / "history.png").read_bytes().startswith(b"\x89PNG")
    assert "epsilon = 4 at delta = 1e-05" in (folder / "privacy.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--no-dp", "differential privacy is off"),
        ("--hosvd --epsilon 2", "epsilon = 2 at"),
        (
            "--dp-c 0.5 --dp-noise-std 0.01 --dp-use-svd --dp-truncation-rank 4 --dp-unfold-mode 1 --dp-seed 0",
            "simulation only.*mean update is clipped to norm 0.5.*deviation 0.01 ",
        ),
    ],
)
def test_the_examples_options(run, options, expected):
    status, output = run(f"train.py --rounds 1 {options}")
    assert status == 0
    assert re.search(expected, " ".join(output.split()))


@pytest.mark.filterwarnings("default:No plot")
def test_demo_works_without_matplotlib_and_overwrites_no_model(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, output = run("feddl demo --rounds 1 --output out")
    assert status == 0
    assert "Warning: No plot was saved" in output
    saved = (tmp_path / "out" / "model.safetensors").read_bytes()
    assert "already holds a model" in run("feddl demo --rounds 1 --output out")[0]
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == saved


def test_demo_refuses_a_file_as_its_folder(run, tmp_path):
    (tmp_path / "out").touch()
    assert run("feddl demo --rounds 1 --output out") == ("Error: out is a file; name a folder", "")


def test_the_hospitals_learn_together_within_the_budget(run):
    status, output = run("hospitals --repeats 1 --epsilon 4")
    together = [float(auroc) for auroc in re.findall(r"(?m)^ +\d +\d+ +([\d.]+)", output)]
    assert (status, len(together)) == (0, 5)
    assert min(together) > 0.85
    assert "Privacy report: epsilon = 4 " in output


def test_the_cross_silo_example_trains_with_three_site_processes(tmp_path):
    script = Path(__file__).parents[1] / "examples" / "cross_silo" / "run.py"
    result = subprocess.run([sys.executable, script, "--rounds", "2"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("has the final model, and has spent epsilon = 4 ") == 3
    assert float(re.search(r"Test accuracy: ([\d.]+)%", result.stdout)[1]) > 40
