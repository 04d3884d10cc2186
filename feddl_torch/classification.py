"""The default loss and the default metrics."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feddl_torch.data.reader import Reader
from feddl_torch.errors import SettingError, one_line
from feddl_torch.memory import ActivationMeter, working_bytes
from feddl_torch.nests import to_device
from feddl_torch.weights import device_of

_IGNORED_LABEL = -100
_LARGEST_EVALUATION_BATCH = 4096


def _fits(logits: Tensor, labels: Tensor) -> bool:
    """Whether these are scores `[examples, classes, ...]` with one class index for each prediction."""
    return logits.ndim >= 2 and logits.shape[1] > 1 and labels.shape == logits.shape[:1] + logits.shape[2:]


def _could_be_probabilities(labels: Tensor) -> bool:
    return not ((labels < 0) | (labels > 1)).any()


def default_loss(model: nn.Module, batch: Any) -> Tensor:
    return _own_loss(model, batch) if isinstance(batch, Mapping) else _cross_entropy(model, batch)


def _field(output: Any, name: str, default: Any = None) -> Any:
    return output.get(name, default) if isinstance(output, Mapping) else getattr(output, name, default)


def _own_loss(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """Hugging Face's convention: the batch is the model's keywords, and the output has the loss."""
    advice = f"the default loss is model(**batch).loss, here with the keys {list(batch)}"
    try:
        loss = _field(model(**batch), "loss")
    except TypeError as error:
        raise SettingError(f"{advice}, and raised {one_line(error)}; override ClientTrainer.loss") from error
    if not isinstance(loss, Tensor):
        raise SettingError(f"{advice}, and the model gave none; add 'labels', or override ClientTrainer.loss")
    return loss


def _cross_entropy(model: nn.Module, batch: Any) -> Tensor:
    if not (isinstance(batch, (tuple, list)) and len(batch) == 2 and isinstance(batch[1], Tensor)):
        raise SettingError("the default loss needs (inputs, labels) or dict batches; override ClientTrainer.loss")
    output, labels = model(batch[0]), batch[1]
    logits = _field(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise SettingError(
            f"the default loss needs a tensor from the model, not {type(logits).__name__}; override ClientTrainer.loss"
        )
    if labels.is_floating_point():
        if (
            labels.shape == logits.shape
            and logits.ndim >= 2
            and logits.shape[1] > 1
            and _could_be_probabilities(labels)
        ):
            return F.cross_entropy(logits, labels)
    elif _fits(logits, labels):
        return F.cross_entropy(logits, labels.long())
    raise SettingError(
        f"the default loss is cross-entropy over two or more classes, which cannot learn from outputs "
        f"{tuple(logits.shape)} and {labels.dtype} labels {tuple(labels.shape)}; override ClientTrainer.loss"
    )


def _hits(output: Any, batch: Any) -> Tensor | None:
    """The number of right predictions and of all predictions, or `None` if this is not classification."""
    logits = _field(output, "logits", output)
    if isinstance(batch, Mapping):
        labels = batch.get("labels", batch.get("label"))
    else:
        labels = batch[-1] if isinstance(batch, (tuple, list)) and len(batch) > 1 else None
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)):
        return None
    # Scores of shape [examples, n, n] could have their classes on either axis.
    ambiguous = logits.ndim == 3 and logits.shape[1] == logits.shape[2]
    if labels.is_floating_point() or ambiguous or not _fits(logits, labels):
        return None
    return torch.stack([(logits.argmax(1) == labels).sum(), (labels.long() != _IGNORED_LABEL).sum()])


@torch.no_grad()
def loss_and_accuracy(
    model: nn.Module, loss: Callable[[nn.Module, Any], Tensor], reader: Reader, size: int, batch_size: int
) -> dict[str, float]:
    """One forward pass over the data. After the first, batches are as large as the device holds well."""
    device = device_of(model)
    outputs: list[Any] = []
    losses, hits = [], []
    start = 0
    with model.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        while start < size:
            order = range(start, min(start + batch_size, size))
            batch = to_device(reader.read(order), device)
            meter = ActivationMeter() if start == 0 and order.stop < size else None
            with meter or nullcontext():
                losses.append(loss(model, batch).double() * len(order))
            hits.append(_hits(outputs[0], batch) if outputs else None)
            outputs.clear()
            start = order.stop
            if meter:
                fitting = batch_size * working_bytes(device) // (4 * meter.bytes + 1)
                batch_size = max(batch_size, min(fitting, _LARGEST_EVALUATION_BATCH))
    metrics = {"loss": float(torch.stack(losses).sum()) / size}
    counted = [hit for hit in hits if hit is not None]
    if len(counted) == len(hits):
        right, total = torch.stack(counted).sum(0).tolist()
        metrics |= {"accuracy": right / total} if total else {}
    return metrics
