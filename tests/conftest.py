import gc
from contextlib import closing, nullcontext

import pytest
import torch
from federating import Network
from hypothesis import settings
from torch.nn.attention import SDPBackend, sdpa_kernel

from feddl_torch.randomness import global_streams_preserved

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Otherwise each full collection walks all that torch and transformers have imported, for half a second.
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request, monkeypatch):
    # The tolerances are float32's, and cuDNN rounds to TF32 by default.
    if request.param == "cuda":
        monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
        monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    # CUDA's fused attention kernels sample dropout themselves, and not from the counter-based generator.
    with sdpa_kernel(SDPBackend.MATH) if request.param == "cuda" else nullcontext():
        yield request.param


@pytest.fixture(params=["batched", "sequential"])
def engine(request):
    return request.param


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    # A coordinator and a site in one process can leave each other's streams in place.
    with global_streams_preserved(torch.device("cpu")), closing(Network(tmp_path)) as network:
        yield network
