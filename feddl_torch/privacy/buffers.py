"""Layers that keep statistics of their inputs. Under DP these would leave a client unclipped."""

import copy
from typing import Literal, NoReturn

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from feddl_torch import checks
from feddl_torch.errors import SettingError, warn


class FrozenBatchNorm(nn.Module):
    """A BatchNorm or InstanceNorm that always uses the statistics it has now. Scale and shift still train."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, layer: _NormBase) -> None:
        super().__init__()
        self.eps = layer.eps
        self.weight, self.bias = layer.weight, layer.bias
        for name, buffer in layer.named_buffers():
            self.register_buffer(name, buffer)

    def forward(self, inputs: Tensor) -> Tensor:
        return F.batch_norm(inputs, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


def _keeps_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, _NormBase) and layer.track_running_stats


def _as_group_norm(layer: _NormBase) -> nn.GroupNorm:
    channels = layer.num_features
    groups = channels
    if isinstance(layer, _BatchNorm):
        # A group of one or two features without spatial extent would normalise its input away.
        smallest = 16 if isinstance(layer, nn.BatchNorm1d) else 4
        groups = max(
            count for count in range(1, 33) if count == 1 or (channels % count == 0 and channels >= smallest * count)
        )
    if isinstance(layer, nn.BatchNorm1d) and channels < 3:
        warn(f"On flat inputs, GroupNorm over {channels} feature(s) leaves almost nothing of them; use how='freeze'.")
    replacement = nn.GroupNorm(groups, channels, eps=layer.eps, affine=layer.affine)
    replacement.weight, replacement.bias = layer.weight, layer.bias
    return replacement


def fix_batchnorm(model: nn.Module, how: Literal["group", "freeze"] = "group") -> nn.Module:
    """A copy of the model in which no layer keeps running statistics, fit for DP.

    `"group"` puts GroupNorm in their place. `"freeze"` keeps the present statistics, which suits a
    pretrained model. Both keep each layer's scale and shift.
    """
    convert = _as_group_norm if checks.choice("how", how, ("group", "freeze")) == "group" else FrozenBatchNorm
    holder = nn.ModuleList([copy.deepcopy(checks.instance("model", model, nn.Module))])
    for name, layer in list(holder.named_modules(remove_duplicate=False)):
        if isinstance(layer, _NormBase) and _keeps_statistics(layer):
            if not type(layer).forward.__module__.startswith("torch."):
                raise SettingError(
                    f"{type(layer).__name__} has a forward of its own, which a replacement would lose; "
                    "build it with track_running_stats=False"
                )
            holder.set_submodule(name, convert(layer).train(layer.training))
    return holder[0]


def refuse_running_statistics(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if _keeps_statistics(layer):
            raise SettingError(
                f"layer '{name}' ({type(layer).__name__}) keeps statistics of clients' data, which DP does not "
                "cover; use model = fdl.fix_batchnorm(model), or how='freeze' to keep its present statistics"
            )


def refuse_changing_buffer(name: str) -> NoReturn:
    raise SettingError(
        f"buffer '{name}' changes in training, which DP does not cover; make it constant or a parameter "
        "(fdl.fix_batchnorm does so for BatchNorm)"
    )
