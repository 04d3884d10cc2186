"""Large matrix products on a CPU. oneDNN uses AVX-512 wherever it is, and torch's default only on Intel processors."""

from typing import Any

import torch
from torch import Tensor

# oneDNN compiles a kernel for each new shape, in about the time of a product with this many terms.
_FEWEST_TERMS = 2**25
HAS_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _onednn_pays(left: Tensor, right: Tensor) -> bool:
    large = left.is_cpu and left.numel() * right.shape[1] >= _FEWEST_TERMS
    return large and HAS_AVX512 and left.dtype == right.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class _ByOneDNN(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Any:
        context.save_for_backward(right)
        # Detached, since autograd lets no one change a function's output in place if it is a view.
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "").detach()

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> Any:
        return product(gradients, context.saved_tensors[0].T), None


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where `right` is a matrix that needs no gradient."""
    result: Tensor = _ByOneDNN.apply(left, right) if _onednn_pays(left, right) else left @ right
    return result


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if _onednn_pays(left, right):
        total.add_(product(left, right))
    else:
        total.addmm_(left, right)
