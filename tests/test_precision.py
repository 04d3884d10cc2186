"""The precision guard. The CUDA settings exist without a GPU, so both backends are tested everywhere."""

import itertools

import pytest
import torch
from torch import backends

from feddl_torch.precision import full_precision

MATMUL_SETTINGS = {"cpu": backends.mkldnn.matmul, "cuda": backends.cuda.matmul}
STATEMENTS = [
    "pass",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cuda.matmul.allow_tf32 = True",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'bf16'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = 'tf32'",
    "backends.fp32_precision = backends.cudnn.fp32_precision = 'tf32'",
    "backends.fp32_precision = backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'; backends.cuda.matmul.fp32_precision = 'tf32'",
]
device_types = pytest.mark.parametrize("device_type", MATMUL_SETTINGS)


def reset_settings():
    torch.set_float32_matmul_precision("highest")
    for setting in (backends, backends.cudnn, *MATMUL_SETTINGS.values()):
        setting.fp32_precision = "none"


@pytest.fixture(autouse=True)
def default_settings():
    reset_settings()
    yield
    reset_settings()


def read_settings():
    """The effective value of each setting. A legacy getter raises if the two APIs disagree."""
    libraries = backends.cudnn, backends.mkldnn
    settings = backends, *libraries, *MATMUL_SETTINGS.values(), *(library.conv for library in libraries)
    values = [setting.fp32_precision for setting in settings]
    for getter in (torch.get_float32_matmul_precision, lambda: backends.cuda.matmul.allow_tf32):
        try:
            values.append(getter())
        except RuntimeError:
            values.append(None)
    return values


def probe_inheritance():
    """The settings as they are, and after each change of an ancestor, which only inheriting ones follow."""
    states = [read_settings()]
    for ancestor, precision in itertools.product((backends, backends.cudnn), ("ieee", "tf32", "none")):
        ancestor.fp32_precision = precision
        states.append(read_settings())
    return states


@device_types
@pytest.mark.parametrize("statement", STATEMENTS)
def test_matmul_is_ieee_inside_and_inheritance_is_restored_on_exit(statement, device_type):
    exec(statement)
    expected = probe_inheritance()
    reset_settings()
    exec(statement)
    device = torch.device(device_type)
    with full_precision(device):
        with full_precision(device):
            pass
        assert MATMUL_SETTINGS[device_type].fp32_precision in ("ieee", "none")
    assert probe_inheritance() == expected


@device_types
@pytest.mark.parametrize("statement", STATEMENTS[:5])
def test_cudnn_flags_work_inside(statement, device_type):
    exec(statement)
    with full_precision(torch.device(device_type)), backends.cudnn.flags(enabled=True, deterministic=True):
        assert backends.cudnn.deterministic
        assert MATMUL_SETTINGS[device_type].fp32_precision in ("ieee", "none")


def test_autograd_autocast_and_precision_are_restored_after_an_exception():
    matrix = torch.ones(2, 2, requires_grad=True)

    def multiply_and_raise():
        with full_precision(matrix.device):
            product = matrix @ matrix
            assert (product.dtype, product.requires_grad) == (torch.float32, False)
            raise KeyError

    torch.set_float32_matmul_precision("medium")
    with torch.autocast("cpu", torch.bfloat16):
        with pytest.raises(KeyError):
            multiply_and_raise()
        product = matrix @ matrix
    assert (product.dtype, product.requires_grad) == (torch.bfloat16, True)
    assert torch.get_float32_matmul_precision() == "medium"
