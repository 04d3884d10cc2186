"""A model between coordinator and site: what both must have alike, and the weights that travel."""

import torch
from torch import Tensor, nn

from feddl_torch.errors import SettingError
from feddl_torch.network.messages import printable
from feddl_torch.storage.describing import digest
from feddl_torch.weights import Layout, copy_all, named_tensors, plain_name

_LAYER_SETTINGS = (
    *("kernel_size", "stride", "padding", "padding_mode", "dilation", "groups", "ceil_mode", "output_size"),
    *("num_groups", "eps", "dim", "p", "negative_slope", "approximate", "padding_idx", "mode"),
    *("num_heads", "batch_first", "norm_first", "activation", "dropout", "add_zero_attn", "nonlinearity", "momentum"),
    *("size", "scale_factor", "align_corners", "recompute_scale_factor", "upscale_factor", "downscale_factor"),
    *("min_val", "max_val", "alpha", "beta", "k", "lambd", "lower", "upper", "threshold", "value"),
    *("output_padding", "output_ratio", "count_include_pad", "divisor_override", "norm_type", "max_norm"),
    *("start_dim", "end_dim", "unflattened_size", "normalized_shape", "scale_grad_by_freq", "include_last_offset"),
    *("reduction", "ignore_index", "label_smoothing", "margin", "delta"),
)


def _shown(setting: object) -> object:
    """A function prints its address, which differs between processes."""
    return getattr(setting, "__name__", type(setting).__name__) if callable(setting) else setting


class Cargo:
    """The trainable parameters and the persistent buffers, as one vector of bytes. Frozen weights stay at home.

    Attributes:
        packed: That vector. It is reused, since fresh pages cost more than copying into them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._names = model, Layout(model, buffers=True).names
        self._sizes = [tensor.nbytes for tensor in self._tensors(model)]
        self.packed = torch.empty(sum(self._sizes), dtype=torch.uint8, device="cpu")

    def _tensors(self, model: nn.Module) -> list[Tensor]:
        by_name = named_tensors(model)
        return [by_name[name].detach() for name in self._names]

    def pack(self, model: nn.Module) -> Tensor:
        """From the model, or from a copy of it."""
        sources = [tensor.reshape(-1).contiguous().view(torch.uint8) for tensor in self._tensors(model)]
        copy_all(self.packed.split(self._sizes), sources)
        return self.packed

    def unpack(self) -> None:
        for tensor, piece in zip(self._tensors(self._model), self.packed.split(self._sizes), strict=True):
            aligned = piece.clone() if piece.storage_offset() % tensor.itemsize else piece
            tensor.copy_(aligned.view(tensor.dtype).view(tensor.shape))

    def description(self) -> dict[str, str]:
        """Tensors, torch's own layers, and the values of what is frozen. Users' code cannot be compared."""
        tensors = zip(self._names, self._tensors(self._model), strict=True)
        parts = {plain_name(name): f"{tensor.dtype} {tuple(tensor.shape)}" for name, tensor in tensors}
        for name, parameter in self._model.named_parameters():
            if not parameter.requires_grad:
                parts[plain_name(name)] = f"frozen, with values {digest([parameter])}"
        for name, module in self._model.named_modules():
            # Read from attributes, since what a layer prints changes between versions of torch.
            settings = [f"{key}={_shown(vars(module)[key])}" for key in _LAYER_SETTINGS if key in vars(module)]
            if type(module).__module__.startswith("torch.nn.") and (settings or not any(module.children())):
                parts[f"layer '{plain_name(name)}'"] = f"{type(module).__name__}({', '.join(settings)})"
        return parts | {"order of tensors": digest(map(plain_name, self._names))}

    def refuse_other(self, theirs: dict[str, str]) -> None:
        ours = self.description()
        for name in (*theirs, *ours):
            if ours.get(name) != theirs.get(name):
                difference = f"{name} is {ours.get(name, 'absent')} here, and {theirs.get(name, 'absent')} there"
                raise SettingError(f"this site's model is not the coordinator's: {printable(difference)}")
