"""Whole runs on a GPU, against the same runs on a CPU. The `device` fixture covers the parts."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from support import LOOPBACK, close, find_free_port, flat, labelled, toy_privacy
from torch import nn

import feddl_torch as fdl
from feddl_torch import keystream

pytestmark = [toy_privacy, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

NOISE = {"clip_norm": 0.1, "noise_multiplier": 0.5, "seed": 3}
MODES = {
    "no DP": {"server_optimizer": lambda parameters: torch.optim.SGD(parameters, lr=1, momentum=0.9)},
    "central": {"privacy": fdl.CentralDP(**NOISE), "clients_per_round": 6, "diagnostics": True},
    "per tensor": {"privacy": fdl.CentralDP(**NOISE, per_tensor=True)},
    "aggregate": {"privacy": fdl.CentralDP(**NOISE, clip="aggregate")},
    "HOSVD": {"privacy": fdl.CentralDP(**NOISE | {"noise_multiplier": 0.02}, hosvd=fdl.HOSVD(rank=2))},
    "full HOSVD": {"privacy": fdl.CentralDP(**NOISE, hosvd=fdl.HOSVD(mode=None))},
    "correlated": {"privacy": fdl.CentralDP(**NOISE, correlated=fdl.BLT()), "clients_per_round": 4},
    "adaptive": {"privacy": fdl.CentralDP(**NOISE | {"clip_norm": "auto"}, train_loss=fdl.PrivateMean(high=3))},
    "local": {"privacy": fdl.LocalDP(**NOISE), "dropout_rate": 0.2},
    "distributed": {"privacy": fdl.DistributedDP(**NOISE)},
    "record": {"privacy": fdl.RecordDP(**NOISE)},
    "secure": {"secure_aggregation": fdl.SecureAggregation()},
    "secure central": {"privacy": fdl.CentralDP(**NOISE), "secure_aggregation": fdl.SecureAggregation()},
    "median": {"aggregation": fdl.median},
    "trimmed mean": {"aggregation": fdl.TrimmedMean()},
}


def session_on(device, **options):
    torch.manual_seed(0)
    model, clients = fdl.models.mnist_cnn(), labelled([3, 4, 4, 9, 9, 6, 1, 8], (1, 28, 28))
    model[0].bias.requires_grad_(False)
    options |= {"test_data": clients[3], "validation_clients": clients[:2], "seed": 1, "device": device}
    return fdl.Session(model, fdl.ClientTrainer(lr=0.05, batch_size=4), clients, rounds=3, **options)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("options", MODES.values(), ids=MODES)
def test_with_the_hosts_noise_a_gpu_gives_the_cpus_model(options, engine, device, monkeypatch):
    monkeypatch.setattr(keystream, "device_cipher", lambda device: None)
    start, expected, found = (session_on(where, engine=engine, **options) for where in ("cpu", "cpu", device))
    records = expected.run()[-1], found.run()[-1]
    assert next(found.model.parameters()).is_cuda
    moved = flat(expected.model) - flat(start.model)
    assert (flat(found.model) - flat(expected.model)).norm() < 0.01 * moved.norm()
    assert records[1].metrics["loss"] == pytest.approx(records[0].metrics["loss"], rel=0.01)
    assert found.epsilon == expected.epsilon


@pytest.mark.parametrize("options", MODES.values(), ids=MODES)
def test_a_resumed_run_goes_on_as_an_unbroken_one(options, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    unbroken = session_on("cuda", **options)
    unbroken.run()
    session_on("cuda", run_dir=tmp_path, **options).step()
    resumed = session_on("cuda", run_dir=tmp_path, **options)
    assert resumed.round == 1
    resumed.run()
    assert torch.equal(flat(resumed.model), flat(unbroken.model))
    assert resumed.epsilon == unbroken.epsilon


def test_noise_comes_from_the_kernel_and_the_host_makes_only_its_key():
    stream, twin = keystream.Keystream(bytes(32)), keystream.Keystream(bytes(32))
    normals = stream.normals(80_000, torch.device("cuda", 0)).cpu()
    cipher = Cipher(algorithms.ChaCha20(twin.words(4).tobytes(), bytes(16)), None).encryptor()
    words = torch.frombuffer(bytearray(cipher.update(bytes(8 * 80_000))), dtype=torch.int64)
    expected = torch.special.ndtri((words >> 12).double() * 2.0**-52 + 0.5)
    close(normals.sort().values, expected.sort().values, 1e-9)
    assert stream.words(1) == twin.words(1)


UNDER_TF32 = """
import sys, warnings, torch, test_gpu
import feddl_torch as fdl
warnings.simplefilter("ignore")
def compute_results():
    for name in ("central", "aggregate", "HOSVD", "full HOSVD"):
        torch.manual_seed(0)
        model = torch.nn.Linear(512, 512, bias=False, device="cuda")
        aggregator = fdl.Aggregator(model, privacy=test_gpu.MODES[name]["privacy"], clients_per_round=8)
        aggregator.add_stacked({"weight": matrix * torch.randn(8, 1, 1, device="cuda")}, [1.0] * 8)
        aggregator.step()
        yield test_gpu.flat(model)
    yield matrix @ matrix
matrix = torch.randn(512, 512, device="cuda")
expected = list(compute_results())
exec(sys.argv[1])
print(*map(torch.equal, compute_results(), expected))
"""


@pytest.mark.parametrize(
    "switch",
    [
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_aggregation_is_bitwise_equal_under_tf32_and_leaves_it_enabled(switch):
    """In a process of its own, since torch refuses a mix of its ways to switch TF32 on."""
    output = subprocess.check_output([sys.executable, "-c", UNDER_TF32, switch], cwd=Path(__file__).parent, text=True)
    assert output.split() == ["True"] * 4 + ["False"]


def test_frozen_weights_that_a_client_overwrites_stay_as_they_were():
    class Overwrites(fdl.ClientTrainer):
        def train(self, model, data):
            assert torch.equal(model[0].weight, before)
            model[0].weight.data.zero_()
            super().train(model, data)

    model = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 3)).cuda()
    before = copy.deepcopy(model[0].weight)
    fdl.Session(model, Overwrites(), labelled([3, 4]), rounds=2, engine="sequential").run()
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_weight_that_is_not_finite_undoes_the_round(value, dtype):
    class Spoils(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0][300, 7] = value

    model = nn.Linear(500, 500).to("cuda", dtype)
    before = flat(model)
    with pytest.raises(fdl.DivergenceError):
        fdl.Aggregator(model, server_optimizer=Spoils).step()
    assert torch.equal(flat(model), before)


ONE_RANK = """
import json, warnings, torch, test_gpu as own
warnings.simplefilter("ignore")
torch.backends.cudnn.deterministic = True
results = {}
for name in ("no DP", "central", "HOSVD", "local", "record", "median"):
    sessions = []
    for processes in (1, 2):
        # One GPU takes one rank, so a team of one stands in for several.
        own.fdl.federation.choice.process_count = lambda: processes
        sessions.append(own.session_on("cuda", **own.MODES[name]))
        sessions[-1].run()
    results[name] = float((own.flat(sessions[0].model) - own.flat(sessions[1].model)).abs().max())
print(json.dumps([torch.distributed.get_backend(), results]))
"""


def test_a_team_of_one_rank_over_nccl_gives_the_lone_result():
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "test"}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port(), "NCCL_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", ONE_RANK]
    output = subprocess.check_output(command, cwd=Path(__file__).parent, env=LOOPBACK | rank | address, timeout=120)
    backend, differences = json.loads(output.splitlines()[-1])
    assert backend == "nccl"
    assert max(differences.values()) < 1e-4, differences
