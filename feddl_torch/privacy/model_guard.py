"""Under DP, nothing that clients compute may reach the global model but through a release.

Clients train copies, but a hook or a `loss` can still hold the original, as a closure over `self` does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor, nn

from feddl_torch.errors import SettingError
from feddl_torch.snapshot import Snapshot
from feddl_torch.weights import named_tensors

# The smallest tensors are copied. Of the others, only a write that torch has counted is seen.
_COPIED_BYTES = 2**23


def _held(model: nn.Module) -> dict[str, Tensor]:
    attributes = {
        f"{name}.{key}".lstrip("."): value
        for name, module in model.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_leaf
    }
    return {name: tensor for name, tensor in (attributes | named_tensors(model)).items() if _is_plain(tensor)}


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_inference() or tensor.is_meta or tensor.is_nested)


def _same(tensor: Tensor, saved: Tensor) -> bool:
    return torch.equal(tensor, saved) or (tensor.shape == saved.shape and tensor.allclose(saved, 0, 0, equal_nan=True))


@contextmanager
def model_guarded(model: nn.Module) -> Iterator[None]:
    """Undo what the body leaves on the model. A changed tensor also raises, since later clients may have read it."""
    modules, registered, tensors = list(model.modules()), named_tensors(model), _held(model)
    containers = (value for module in modules for value in vars(module).values() if isinstance(value, (dict, list)))
    snapshot = Snapshot([*modules, *containers])
    names = sorted(tensors, key=lambda name: tensors[name].nbytes)
    totals = zip(names, accumulate(tensors[name].nbytes for name in names), strict=True)
    small = {name: tensors[name].detach().clone() for name, total in totals if total <= _COPIED_BYTES}
    versions = {name: tensor._version for name, tensor in tensors.items() if name not in small}
    try:
        yield
    finally:
        replaced = [name for name, tensor in named_tensors(model).items() if registered.get(name) is not tensor]
        snapshot.restore()
        written = [name for name, saved in small.items() if not _same(tensors[name].detach(), saved)]
        for name in written:
            if tensors[name].shape == small[name].shape:
                tensors[name].detach().copy_(small[name])
            else:
                tensors[name].data = small[name]
        lost = [name for name, version in versions.items() if tensors[name]._version != version]
        if changed := lost + written + replaced:
            state = "It may now hold private data: discard this model" if lost else "The change was undone"
            raise SettingError(
                f"clients' training changed '{changed[0]}' of the global model, which DP does not cover. {state}. "
                "A hook or loss must use the module that it is given, and not one that it holds in a closure. "
                "If this is a cache, fill it by running the model once beforehand"
            )
