"""What can be checked of the CUDA code without a GPU. With one, the `device` fixture runs the other tests on it."""

import os
import pkgutil
import subprocess
import sys
from collections import Counter
from itertools import zip_longest
from pathlib import Path

import pytest
import torch
from support import close
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import feddl_torch as fdl
from feddl_torch import blocks, kernels, keystream
from feddl_torch.blocks import Block, Dense, Factored

INTERPRETED = """
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from feddl_torch.keystream import device_cipher

cpu = torch.device("cpu")
kernel = device_cipher(cpu)
for key, blocks in [(bytes(32), 1), (b"\\xff" * 32, 256), (bytes(range(100, 132)), 777)]:
    expected = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(bytes(64 * blocks))
    print(kernel(key, blocks, cpu).T.numpy().tobytes() == expected)

import test_cuda_paths
from feddl_torch import blocks
from feddl_torch.kernels import rows as row_kernels

print(blocks._checked_matrices(cpu)[1])
blocks.device_matrices = lambda device: row_kernels.Matrices
row_kernels._pieces.cache_clear()
row_kernels.WIDTH = 8
test_cuda_paths.assert_fused_as_part_by_part(cpu, 7, [1, 7, 0, 8, 9, 75])
"""


def test_the_kernels_are_right_under_tritons_interpreter():
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    output = subprocess.check_output([sys.executable, "-c", INTERPRETED], env=environment, cwd=Path(__file__).parent)
    assert output.split() == [b"True"] * 4


def assert_fused_as_part_by_part(device, rows, widths):
    values = torch.randn(rows, sum(widths), device=device) * torch.logspace(-30, 30, rows, device=device)[:, None]
    parts = [Dense(part) for part in values.split(widths, dim=1)]
    parts += [Factored(values[:, None, :2].sin(), values[:, None, :3].cos()), Dense(values[:, :9:3])]
    block, margins = Block(parts, [1] * rows, range(rows)), torch.ones(len(parts), dtype=torch.float64, device=device)
    ((_, squares),) = block.finite_rows(margins)
    assert block._fused[1] == [len(widths), len(widths) + 1]
    exact = [part.rows().double() for part in parts]
    torch.testing.assert_close(squares, torch.stack([own.square().sum(1) for own in exact], 1), rtol=1e-6, atol=0)
    for scales in (squares.clamp(min=1e-70).rsqrt().float(), squares.sum(1, keepdim=True).rsqrt().float()):
        totals = torch.ones(sum(own.shape[1] for own in exact), device=device).split([own.shape[1] for own in exact])
        block.add_to(totals, scales)
        for total, own, column in zip(totals, exact, scales.expand_as(squares).T, strict=True):
            close(total, 1 + column.double() @ own)
    values[1, widths[0] + 1] = torch.nan
    assert list(next(block.finite_rows(margins))[0].clients) == [0, *range(2, rows)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("rows", [2, 7, 512])
def test_a_gpu_takes_all_dense_parts_at_once(rows):
    assert_fused_as_part_by_part("cuda:0", rows, [1, 1023, 0, 1024, 1025, 1_100_003])


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("kernels.chacha:kernel", "*i32 *i64 i32"),
        ("kernels.rows:squares_kernel", "*i64 *i64 *fp64 i32"),
        ("kernels.rows:gather_kernel", "*fp64 *i64 *fp64 i32"),
        ("kernels.rows:sum_kernel", "*i64 *i64 *i64 *fp32 i32 i32 i32"),
    ],
)
def test_the_kernels_compile_for_sm_90(name, types, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = pkgutil.resolve_name(f"feddl_torch.{name}")
    signature = dict(zip_longest(kernel.arg_names, types.split(), fillvalue="constexpr"))
    sizes = {name: size for name, size in {"ROWS": 4, "WIDTH": 256}.items() if name in signature}
    source = triton.compiler.ASTSource(kernel, signature, sizes)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=kernels.OPTIONS)
    assert ".target sm_90" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")


def test_a_kernel_that_fails_its_own_check_is_not_used(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(
        "feddl_torch.kernels.chacha.chacha_blocks", lambda key, blocks, device: torch.zeros(8, blocks).long()
    )
    with pytest.warns(fdl.FedDLWarning, match="on the host.*a wrong answer"):
        assert keystream.device_cipher.__wrapped__(torch.device("cpu")) is None


class HostTraffic(TorchDispatchMode):
    """Counts reads of a device value, which make the host wait, and answers them with "all is finite"."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default) and args[0].is_cuda:
            self.counts["reads"] += 1
            return True
        return func(*args, **(kwargs or {}))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older fake tensors need a CUDA driver")
@pytest.mark.filterwarnings("ignore:The model is unlikely")
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("settings", [None, {}, {"per_tensor": True}, {"clip": "aggregate"}])
def test_aggregation_stays_on_the_device_and_waits_for_it_no_more_with_more_clients(settings, on_device, monkeypatch):
    """Fake tensors refuse any operation that mixes devices."""

    def kernel(key, blocks, device):
        keys.append(key)
        return torch.empty(8, blocks, dtype=torch.int64, device=device)

    def reads(clients):
        with FakeTensorMode(allow_non_fake_inputs=True), HostTraffic() as traffic:
            model = torch.nn.Linear(300, 7, device="cuda:0")
            privacy = None if settings is None else fdl.CentralDP(clip_norm=1, noise_multiplier=1, **settings)
            aggregator = fdl.Aggregator(model, privacy=privacy, clients_per_round=clients)
            for _ in range(clients):
                aggregator.add({name: torch.ones_like(parameter) for name, parameter in model.named_parameters()})
            aggregator.step()
        assert model.weight.is_cuda
        return traffic.counts["reads"]

    keys = []
    monkeypatch.setattr(blocks, "device_matrices", lambda device: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(keystream, "device_cipher", lambda device: kernel if on_device else None)
    assert 0 < reads(2) == reads(40) <= 4
    assert len(set(keys)) == (2 if on_device and settings is not None else 0)
