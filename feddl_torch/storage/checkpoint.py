"""A nest of tensors and plain values as one safetensors file, with a checksum. Nothing is pickled."""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from feddl_torch.errors import SettingError, StorageError
from feddl_torch.weights import raw_bytes


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(raw_bytes(tensors[name]), checksum)
    return checksum


def pack(state: Mapping[str, Any]) -> bytes:
    tensors: dict[str, Tensor] = {}

    def outline(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            # A copy, as safetensors refuses tensors that share memory.
            tensors[path] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            return {"tensor": path}
        if isinstance(value, Mapping):
            return {"dict": [[key, outline(item, f"{path}/{key}".lstrip("/"))] for key, item in value.items()]}
        if isinstance(value, (tuple, list)):
            items = [outline(item, f"{path}/{position}") for position, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        if not isinstance(value, (int, float, str, type(None))):
            raise SettingError(f"run_dir saves tensors, numbers and strings, and {path} is a {type(value).__name__}")
        return value

    tensors["outline"] = torch.frombuffer(bytearray(json.dumps(outline(state, "")).encode()), dtype=torch.uint8)
    try:
        return safetensors.torch.save(tensors | {"checksum": torch.tensor([_checksum(tensors)], device="cpu")})
    except KeyError as error:
        raise SettingError(f"run_dir cannot save a tensor of {error}; keep it in another type") from None


def unpack(content: bytes) -> dict[str, Any]:
    def filled(node: dict[str, Any]) -> Any:
        if "tensor" in node:
            return tensors[node["tensor"]]
        return dict(node["dict"]) if "dict" in node else tuple(node["tuple"])

    # The checksum does not cover names, so a damaged one shows as a tensor that is missing.
    with suppress(safetensors.SafetensorError, KeyError):
        tensors = safetensors.torch.load(content)
        if int(tensors.pop("checksum")) == _checksum(tensors):
            state: dict[str, Any] = json.loads(bytes(raw_bytes(tensors["outline"])), object_hook=filled)
            return state
    raise StorageError("its checkpoint is damaged")
