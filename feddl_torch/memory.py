"""How much memory a forward pass takes, and how much one pass should take on a device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def working_bytes(device: torch.device) -> int:
    """On a CPU, where larger passes stop paying. On a GPU, a share that leaves room for the backward pass."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) // 16
    return 64 * 2**20


class ActivationMeter(TorchFunctionMode):
    """Adds up the bytes of the tensors that torch functions return inside the `with` block, and notes 16-bit ones."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0
        self.low_precision = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple) else (result,):
            if (
                isinstance(output, torch.Tensor)
                and not output._is_view()
                and not any(output is given for given in args)
            ):
                self.bytes += output.numel() * output.element_size()
                self.low_precision |= output.is_floating_point() and output.element_size() < 4
                self.low_precision |= torch.is_autocast_enabled(output.device.type)
        return result
