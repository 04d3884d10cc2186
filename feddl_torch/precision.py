"""Full-precision arithmetic, whatever reduced precision the user has enabled."""

from contextlib import AbstractContextManager

import torch

# The accessors behind `torch.backends.*.fp32_precision`, which cost several times more through those attributes.
_get_precision, _set_precision = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
_REDUCED_PRECISIONS = ("tf32", "bf16")


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _get_stored_precision(*settings: tuple[str, str]) -> str:
    """The stored value of the first `(backend, op)` setting, which is "none" if it inherits from the later ones.

    torch 2.10 reports only the effective value, so an ancestor is changed briefly to see whether the setting follows.
    """
    setting, *ancestors = settings
    effective: str = _get_precision(*setting)
    if not ancestors or effective == "none":
        return effective
    stored_parent = _get_stored_precision(*ancestors)
    probe = "tf32" if effective == "ieee" else "ieee"
    _set_precision(*ancestors[0], probe)
    try:
        return "none" if _get_precision(*setting) == probe else effective
    finally:
        _set_precision(*ancestors[0], stored_parent)


class _FullPrecision:
    """A class, since nested generator-based context managers cost more than a small block's arithmetic."""

    __slots__ = ("_autocast_enabled", "_backend", "_device_type", "_grad_enabled", "_stored_precision")

    def __init__(self, device: torch.device) -> None:
        self._device_type = device.type
        self._backend = "cuda" if self._device_type == "cuda" else "mkldnn"
        self._stored_precision: str | None = None

    def __enter__(self) -> None:
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast_enabled = torch.is_autocast_enabled(self._device_type)
        # Only matmul: changing the convolution settings makes `torch.backends.cudnn.flags()` raise.
        matmul = self._backend, "matmul"
        if _get_precision(*matmul) in _REDUCED_PRECISIONS:
            self._stored_precision = _get_stored_precision(matmul, (self._backend, "all"), ("generic", "all"))
            _set_precision(*matmul, "ieee")
        if self._autocast_enabled:
            torch.set_autocast_enabled(self._device_type, False)
        torch.set_grad_enabled(False)

    def __exit__(self, *exception_info: object) -> None:
        torch.set_grad_enabled(self._grad_enabled)
        if self._autocast_enabled:
            torch.set_autocast_enabled(self._device_type, True)
        if self._stored_precision is not None:
            _set_precision(self._backend, "matmul", self._stored_precision)


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Disable autograd, autocast, and TF32 or bfloat16 matmul, whose rounding could exceed an update's clip norm."""
    return _FullPrecision(device)
