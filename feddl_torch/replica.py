"""Deep copies that are put back between clients, so that nothing passes from one client to the next."""

import copy
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feddl_torch.errors import SettingError, one_line
from feddl_torch.randomness import reseed
from feddl_torch.reachability import GENERATOR_TYPES
from feddl_torch.snapshot import Snapshot
from feddl_torch.weights import copy_all, model_tensors

Pair = tuple[Any, Any]

# Larger data that is not the model's, such as a public data set, is too slow to copy back for every client.
_LARGE_BYTES = 2**22


class Replica[T]:
    """A copy, with every object, container, tensor, array and random generator inside it.

    Copying anew for each client would often take longer than its training. Originals in `lent` are not copied at all:
    each client reads their memory, and torch copies it at that client's first write, by whatever route.
    """

    def __init__(
        self, value: T, pairs: Iterable[Pair], always_restored: Iterable[Tensor] = (), lent: Iterable[Tensor] = ()
    ) -> None:
        self.value = value
        self._lent = set(map(id, lent))
        unique = list({id(own): (own, original) for own, original in pairs}.values())
        self._copies = [own for own, _ in unique]
        self.snapshot = Snapshot(own for own, _ in unique if not isinstance(own, (Tensor, *GENERATOR_TYPES)))
        self.generators = [own for own, _ in unique if isinstance(own, GENERATOR_TYPES)]
        self._parameters = [(own, own.data, original) for own, original in unique if _is_parameter(original)]
        self._tensors = [pair for pair in unique if isinstance(pair[0], Tensor) and _writable(pair[0])]
        always = set(map(id, always_restored))
        self._always = [id(own) in always or own.numel() * own.itemsize <= _LARGE_BYTES for own, _ in self._tensors]
        self._versions = [own._version for own, _ in self._tensors]
        arrays = [pair for pair in unique if isinstance(pair[0], np.ndarray)]
        for own, _ in arrays:
            own.flags.writeable = own.nbytes <= _LARGE_BYTES
        self._arrays = [(own, own.copy()) for own, _ in arrays if own.flags.writeable]

    def reset(self, seed_for: Callable[[str], int] | None = None) -> T:
        """Undo all changes, and give each generator a seed of the next client's own."""
        self.snapshot.restore()
        for own, storage, original in self._parameters:
            own.data = torch._lazy_clone(original.data) if id(original) in self._lent else storage
            own.grad, own.requires_grad = None, original.requires_grad
            if own._backward_hooks or original._backward_hooks:
                copy_gradient_hooks(own, original)
        states = zip(self._tensors, self._always, self._versions, strict=True)
        stale = [pair for pair, always, version in states if always or pair[0]._version != version]
        stale = [pair for pair in stale if id(pair[1]) not in self._lent]
        copy_all([own for own, _ in stale], [original for _, original in stale])
        self._versions = [own._version for own, _ in self._tensors]
        for array, saved in self._arrays:
            np.copyto(array, saved)
        if seed_for is not None:
            for position, generator in enumerate(self.generators):
                reseed(generator, seed_for(f"{type(self.value).__name__}.{position}"))
        torch.clear_autocast_cache()
        return self.value

    def get_copy_ids(self) -> set[int]:
        """The ids of the objects that `reset` restores, and of their attribute dicts."""
        return {id(item) for own in self._copies for item in (own, getattr(own, "__dict__", own))}

    def changed(self) -> bool:
        """Whether anything has been changed since `reset`."""
        return (
            self.snapshot.changed()
            or self._versions != [own._version for own, _ in self._tensors]
            or any(array.tobytes() != saved.tobytes() for array, saved in self._arrays)
        )


def _is_parameter(value: object) -> bool:
    """A scripted module's parameters may be plain tensors."""
    return isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.requires_grad and value.is_leaf)


def _writable(tensor: Tensor) -> bool:
    """An expanded tensor cannot be changed in place, by a client or by us."""
    if tensor.layout != torch.strided:
        return False
    return not any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def copy_gradient_hooks(own: Tensor, original: Tensor) -> None:
    """deepcopy drops a parameter's hooks, and a client may have added some of its own."""
    if own._backward_hooks:
        own._backward_hooks.clear()
    for hook in (original._backward_hooks or {}).values() if own.requires_grad else ():
        own.register_hook(hook)


def _copied_pairs(memo: dict[int, Any]) -> list[Pair]:
    """Each object that deepcopy made, with its original. deepcopy lists the originals under the memo's own id."""
    return [(memo[id(original)], original) for original in memo.get(id(memo), ())]


def _lend(parameter: nn.Parameter) -> nn.Parameter | None:
    """A copy-on-write copy of a frozen parameter, if its kind and its memory allow one."""
    if parameter.requires_grad or type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
        return None
    if parameter.is_cpu and parameter.is_shared():
        return None
    if not parameter.untyped_storage().resizable():
        # torch cannot copy on write what a mapped checkpoint or an array also holds, so the weights move out, once.
        parameter.data = parameter.data.clone()
    # A write to a slice would copy all of its storage.
    if parameter.untyped_storage().nbytes() == parameter.nbytes:
        with suppress(RuntimeError):
            return nn.Parameter(torch._lazy_clone(parameter.data), requires_grad=False)
    return None


def _has_compiled_forward(layer: nn.Module) -> bool:
    """After `layer.forward = torch.compile(layer.forward)`, a copy's forward would still run the original layer."""
    if not hasattr(vars(layer).get("forward"), "_torchdynamo_orig_callable"):
        return False
    plain = inspect.unwrap(layer.forward)
    return getattr(plain, "__func__", plain) is inspect.unwrap(type(layer).forward)


def copy_model(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A deep copy in train mode. `memo` maps the ids of objects to their replacements, and receives the copies."""
    try:
        with torch.no_grad():
            own = copy.deepcopy(model, memo).train()
    except Exception as error:
        raise SettingError(f"clients train a copy of the model, but deepcopy failed with {one_line(error)}") from error
    for layer in own.modules():
        if _has_compiled_forward(layer):
            del layer.forward
    return own


@torch.inference_mode(False)
def replicate_model(model: nn.Module) -> Replica[nn.Module]:
    # deepcopy refuses tensors that carry a graph, as the ones cached by weight normalisation do.
    held = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    memo: dict[int, Any] = {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf}
    lent = {parameter: twin for parameter in model.parameters() if (twin := _lend(parameter)) is not None}
    memo |= {id(parameter): twin for parameter, twin in lent.items()}
    own = copy_model(model, memo)
    for layer in own.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()
    # A module may copy itself without the memo, as a scripted one does.
    tensors = list(zip(model_tensors(own), model_tensors(model), strict=True))
    return Replica(own, [*_copied_pairs(memo), *tensors], always_restored=(tensor for tensor, _ in tensors), lent=lent)


def copy_attributes[T](holder: T, memo: dict[int, Any]) -> T:
    """Attributes that cannot be copied, such as an open log, stay shared. Under DP, `SharedState` resets them."""
    own = copy.copy(holder)
    memo[id(holder)] = own
    for name, value in vars(holder).items():
        known, originals = set(memo), list(memo.get(id(memo), ()))
        with suppress(Exception):
            vars(own)[name] = copy.deepcopy(value, memo)
            continue
        # Forget the half-made copies.
        for key in set(memo) - known:
            del memo[key]
        memo[id(memo)] = originals
    return own


def replicate_attributes[T](holder: T) -> Replica[T]:
    memo: dict[int, Any] = {}
    own = copy_attributes(holder, memo)
    return Replica(own, [(own, holder), *_copied_pairs(memo)])
