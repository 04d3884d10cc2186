"""Real processes that are killed, interrupted or out of disk leave a run that resumes within its budget."""

import contextlib
import io
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import Push, close, flat, gaussian_epsilon, push_session, pushing, toy_privacy

import feddl_torch as fdl
from feddl_torch.storage.folder import RunFolder

pytestmark = toy_privacy
HERE = Path(__file__).parent


def test_forty_kills_lose_no_published_round_and_pass_no_budget(tmp_path):
    result = subprocess.run([sys.executable, HERE / "crash_program.py", tmp_path, "40"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert sum(found["kills"].values()) == 40
    assert all(count for name, count in found["kills"].items() if "inside" in name)
    assert any(rounds < entries for rounds, entries, _ in found["runs"])
    assert all(entries == 30 and 4.99 < epsilon <= 5 for _, entries, epsilon in found["runs"])


def session_in(folder, trainer=None):
    privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=2)
    return push_session([pushing([1, 0])] * 2, trainer=trainer, privacy=privacy, rounds=5, run_dir=folder)


@pytest.mark.filterwarnings("ignore:Resuming after a crash")
@pytest.mark.parametrize("restart", [True, False])
@pytest.mark.parametrize(("write", "file"), [("charge", "ledger"), ("commit", "checkpoint"), ("publish", "history")])
def test_a_disk_that_fills_in_mid_write_costs_one_round_at_most(write, file, restart, tmp_path, monkeypatch):
    original, unlimited, calls = (
        getattr(RunFolder, write),
        resource.getrlimit(resource.RLIMIT_FSIZE),
        itertools.count(1),
    )

    def full_the_third_time(folder, *args):
        if next(calls) == 3:
            room = 20 + (file != "checkpoint" and (tmp_path / f"{file}.jsonl").stat().st_size)
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, unlimited[1]))
        try:
            original(folder, *args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)

    monkeypatch.setattr(RunFolder, write, full_the_third_time)
    session = session_in(tmp_path)
    session.step(), session.step()
    before = flat(session.model)
    with pytest.raises(fdl.StorageError, match=f"{file}.* cannot be used"):
        session.run()
    assert torch.equal(flat(session.model), before) == (file != "history")
    assert not list(tmp_path.glob("*.partial"))
    history = (session_in(tmp_path) if restart else session).run()
    lost = file == "checkpoint" or (file == "ledger" and restart)
    reopened = session_in(tmp_path)
    assert [record.round for record in history] == [1, 2, 3, 4, 5]
    assert (reopened.history, reopened.epsilon) == (history, pytest.approx(gaussian_epsilon(2, 1, 5 + lost)))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_no_space_is_named_and_the_last_checkpoint_stays_whole(tmp_path):
    session = session_in(tmp_path)
    session.step()
    (tmp_path / "checkpoint.safetensors.partial").symlink_to("/dev/full")
    with pytest.raises(fdl.StorageError, match="No space left"):
        session.step()
    with pytest.warns(fdl.FedDLWarning, match="1 charged round"):
        close(flat(session_in(tmp_path).model), flat(session.model), tolerance=0)


@pytest.fixture
def ctrl_c_works():
    """A job that a shell starts in the background ignores SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def signalling(number, times):
    class Signalling(Push):
        def train(self, model, data):
            for _ in range(times if (self.context.round, self.context.client_id) == (3, 0) else 0):
                signal.raise_signal(number)
            super().train(model, data)

    return Signalling()


@pytest.mark.filterwarnings("ignore:Training clients one at a time")
@pytest.mark.parametrize(("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
@pytest.mark.parametrize("times", [1, 2])
def test_one_signal_lets_the_round_finish_and_two_do_not(number, stop, times, tmp_path, ctrl_c_works):
    handler, seen, session = signal.getsignal(number), [], session_in(tmp_path, signalling(number, times))
    with pytest.raises(stop):
        session.run(seen.append)
    assert signal.getsignal(number) is handler
    assert len(seen) == session.round == len((tmp_path / "history.jsonl").read_text().splitlines()) == 4 - times
    assert session.privacy_report().rounds == 3


def test_a_second_process_is_refused_and_sigterm_frees_the_folder(tmp_path):
    script = (
        "import sys, time, warnings; from test_crashes import session_in; warnings.simplefilter('ignore');"
        "session_in(sys.argv[1]).run(lambda record: print(flush=True) or sys.stdin.readline())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(HERE.parent), str(HERE)])}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], env=environment, **pipes) as first:
        first.stdout.readline()
        with pytest.raises(fdl.StorageError, match="another process"):
            session_in(tmp_path)
        first.terminate()
        _, errors = first.communicate("\n", timeout=60)
    assert (first.returncode, errors.strip()) == (
        143,
        "Stopping once this round is saved. Interrupt again to stop now.",
    )
    assert session_in(tmp_path).round == 1


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_process_forked_during_a_round_can_be_terminated(tmp_path):
    def fork_and_terminate(record):
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM

    assert len(session_in(tmp_path).run(fork_and_terminate)) == 5


def test_a_charge_is_synced_before_any_client_trains_and_a_checkpoint_before_it_is_published(tmp_path, monkeypatch):
    """A killed process keeps its page cache, so only the calls can show what a power cut would keep."""

    # The batched engine calls `loss` only while it traces, and `collate` whenever it reads a client's data.
    class Noting(Push):
        def collate(self, examples):
            print("train")
            return super().collate(examples)

    def fsync(descriptor):
        stat = os.fstat(descriptor)
        print(*(path.name for path in tmp_path.iterdir() if path.stat().st_ino == stat.st_ino))

    session = session_in(tmp_path, Noting())
    session.step()
    monkeypatch.setattr(os, "fsync", fsync)
    with contextlib.redirect_stdout(io.StringIO()) as events:
        session.step()
    synced = list(dict.fromkeys(events.getvalue().split()))
    assert synced == ["ledger.jsonl", "train", "checkpoint.safetensors.partial", "history.jsonl"]
