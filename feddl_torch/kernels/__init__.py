"""Triton kernels are optional, and each gives a known answer on a device before it is used there."""

import importlib.util
from collections.abc import Callable

from feddl_torch.errors import one_line, warn

# Triton warns if a launch leaves this to its default, which differs between its versions.
OPTIONS = {"enable_fp_fusion": True}


def proven[Kernel](check: Callable[[], tuple[Kernel, bool]], otherwise: str) -> Kernel | None:
    """The kernel that `check` loads, if it also found its answer right. `None` where Triton is absent."""
    if importlib.util.find_spec("triton") is None:
        return None
    try:
        kernel, right = check()
        if right:
            return kernel
        fault = "a wrong answer"
    except Exception as error:
        fault = one_line(error)
    warn(f"{otherwise}, which is slower: the GPU's kernel gave {fault}")
    return None
