"""A model as one flat vector, and float32 master copies of its low-precision parameters."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from feddl_torch import checks
from feddl_torch.errors import SettingError
from feddl_torch.precision import at_least_float32

_SHAPE, _SIGNATURE = attrgetter("shape"), attrgetter("dtype", "is_sparse")
_COMMON_SIGNATURES = {(torch.float32, False), (torch.int64, False)}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """All parameters and buffers, a tied one under each of its names."""
    return dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))


def plain_name(name: str) -> str:
    """A tensor's or module's name as it is without `torch.compile`."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


def model_tensors(model: nn.Module) -> list[Tensor]:
    """All parameters and dense buffers, each once."""
    return [*model.parameters(), *dense_buffers(model).values()]


def dense_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Sparse buffers, such as a graph's adjacency, are taken to be constant."""
    return {name: buffer for name, buffer in model.named_buffers() if buffer.layout == torch.strided}


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that train, a tied one under its first name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def copy_modes(copied: nn.Module, original: nn.Module) -> nn.Module:
    """Put each layer of a copy in the train or eval mode of the original's."""
    for own, source in zip(copied.modules(), original.modules(), strict=True):
        own.training = source.training
    return copied


def device_of(model: nn.Module) -> torch.device:
    devices = {tensor.device for tensor in model_tensors(model)}
    if len(devices) > 1:
        raise SettingError(f"the model is spread over {sorted(map(str, devices))}; move it to one device")
    return checks.device(devices.pop() if devices else "cpu")


class Layout:
    """Which tensors make up an update, and where each lies in the flat vector.

    Trainable parameters come first, tied ones once. Persistent buffers follow when `buffers` is true.
    """

    def __init__(self, model: nn.Module, *, buffers: bool) -> None:
        tensors: dict[str, Tensor] = dict(trainable(checks.instance("model", model, nn.Module)))
        if not tensors:
            raise SettingError("the model has no trainable parameters")
        for name, tensor in tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise SettingError(f"parameter {name} has no shape yet; run the model once on a dummy input")
            if tensor.is_complex():
                raise SettingError(f"parameter {name} is complex; store it with torch.view_as_real")
        self.parameter_names = list(tensors)
        self.parameter_count = sum(tensor.numel() for tensor in tensors.values())
        wide = any(tensor.dtype == torch.float64 for tensor in tensors.values())
        self.dtype = torch.float64 if wide else torch.float32
        self.device = device_of(model)
        saved = model.state_dict(keep_vars=True) if buffers else {}
        saved_ids = {id(tensor) for tensor in saved.values()}
        self.buffer_names = [
            name for name, buffer in dense_buffers(model).items() if id(buffer) in saved_ids and not buffer.is_complex()
        ]
        tensors.update((name, model.get_buffer(name)) for name in self.buffer_names)
        self.names = list(tensors)
        self.shapes = [tensor.shape for tensor in tensors.values()]
        self.sizes = [tensor.numel() for tensor in tensors.values()]
        self.size = sum(self.sizes)
        self._scratch: dict[str, Tensor] = {}
        self._model_names = set(named_tensors(model))

    def scratch(self, purpose: str) -> Tensor:
        """A flat vector that each call for the same purpose reuses: fresh pages cost more than summing into them."""
        if purpose not in self._scratch:
            self._scratch[purpose] = torch.empty(self.size, dtype=self.dtype, device=self.device)
        return self._scratch[purpose]

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of a flat vector in the shapes of the model's tensors."""
        return [piece.view(shape) for piece, shape in zip(flat.split(self.sizes), self.shapes, strict=True)]

    def arrange(self, delta: Mapping[str, Tensor], clients: int | None = None) -> list[Tensor]:
        """An update's tensors in order. Raises `SettingError` when it does not fit the model.

        Buffers may be left out. Entries for frozen parameters and second names of tied ones are ignored.
        With `clients`, each tensor holds that many updates along a new first axis.
        """
        if type(delta) is not dict and not isinstance(delta, Mapping):
            raise SettingError(f"it is a {type(delta).__name__}, not a mapping from names to tensors")
        if not self._model_names.issuperset(delta):
            raise SettingError(f"the model has no tensor named {min(map(str, set(delta) - self._model_names))}")
        shapes = self.shapes if clients is None else [(clients, *shape) for shape in self.shapes]
        given: list[Any] = list(map(delta.get, self.names))
        # The usual case, without a Python step for each tensor: a GPU takes less time than that to add one.
        if set(map(type, given)) == {Tensor} and list(map(_SHAPE, given)) == shapes:
            signatures = set(map(_SIGNATURE, given))
            if signatures <= _COMMON_SIGNATURES or not any(dtype.is_complex or sparse for dtype, sparse in signatures):
                return given
        tensors = []
        for name, shape in zip(self.names, shapes, strict=True):
            tensor = delta.get(name)
            if tensor is None and name in self.buffer_names:
                tensor = torch.zeros(shape, dtype=self.dtype, device=self.device)
            if not isinstance(tensor, Tensor) or tensor.is_complex():
                raise SettingError(f"it has no real tensor for {name}")
            if tensor.shape != shape:
                raise SettingError(f"{name} has shape {tuple(tensor.shape)}, not {tuple(shape)}")
            tensors.append(tensor.to_dense() if tensor.is_sparse else tensor)
        return tensors


class Masters:
    """Float32 stand-ins for bfloat16 and float16 tensors, in which small steps add up and are not rounded away."""

    def __init__(self) -> None:
        self._masters: dict[Tensor, Tensor] = {}

    def of(self, tensor: Tensor) -> Tensor:
        """The tensor itself if it is precise enough, or else its master, brought up to date with it."""
        if tensor.dtype == at_least_float32(tensor.dtype):
            return tensor
        master = self._masters.get(tensor)
        if master is None:
            master = self._masters[tensor] = tensor.detach().float()
        else:
            # Values that someone has since written into the tensor win.
            torch.where(master.to(tensor.dtype) == tensor, master, tensor.detach().float(), out=master)
        return master

    def write_back(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor in self._masters:
                tensor.detach().copy_(self._masters[tensor])


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy pair by pair, in one call."""
    if targets:
        with torch.set_grad_enabled(False):
            torch._foreach_copy_(list(targets), list(sources))


@torch.no_grad()
def all_finite(values: Iterable[Tensor]) -> bool:
    tensors = [tensor for tensor in values if tensor.numel()]
    if tensors[0].is_cuda:
        # One launch for all tensors. On a CPU this norm is far slower than aminmax.
        extremes = list(torch._foreach_norm(tensors, torch.inf))
    else:
        extremes = [extreme for tensor in tensors for extreme in tensor.aminmax()]
    return bool(torch.stack(extremes).isfinite().all())
