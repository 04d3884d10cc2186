"""Compares a trace with eager PyTorch. Weights and batches are synthetic, so the verdict depends on no client."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from feddl_torch.counter_random import derive_step_key
from feddl_torch.engine.graph import Node, Trace, Value, aten
from feddl_torch.engine.program import Program, replay_mode
from feddl_torch.engine.request import NotBatchable
from feddl_torch.engine.rewriting import Rewriter
from feddl_torch.engine.sequential import compute_gradients
from feddl_torch.engine.signature import Signature, pad_examples, pad_tokens
from feddl_torch.engine.tracing import Tracer
from feddl_torch.local_model import LocalModel
from feddl_torch.weights import named_tensors

_STEP_COUNT = 3
# Wide enough for TF32 and for a ReLU that rounding flips. Each rule is tested far more tightly.
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 0.02, 0.3


def create_synthetic_batch(signature: Signature, device: torch.device, seed: int, integers: range) -> list[Tensor]:
    """Floats in (0, 1), which suit probabilities and logarithms, and integers from `integers`."""
    generator, tensors = torch.Generator().manual_seed(seed), []
    for spec in signature.specs:
        if spec.dtype.is_floating_point:
            # Examples differ in scale, so that a wrong mask cannot average out.
            values = torch.rand(spec.shape, generator=generator)
            values *= torch.rand(spec.shape[:1] + (1,) * (len(spec.shape) - 1), generator=generator)
        else:
            values = torch.randint(integers.start, integers.stop, spec.shape, generator=generator)
            if values.ndim > 1:
                # An attention mask must leave a token visible.
                values[..., :1] = integers[-1]
        tensors.append(spec.allocate(device).copy_(values))
    return tensors


class Validator:
    """Use it inside `Tracer.isolate_user_code`. `trace` has its range checks, and belongs to `signature`."""

    def __init__(self, tracer: Tracer, trace: Trace, signature: Signature) -> None:
        self._tracer, self._trace, self._signature = tracer, trace, signature
        self._local, self._device = LocalModel(tracer.request.model), tracer.request.layout.device
        self._program: Program | None = None
        self._integers = range(2)
        self._starts: dict[str, Tensor] = {}
        dtypes = {value.dtype for node in trace.nodes for value in node.inputs}
        self._tolerance = _LOW_PRECISION_TOLERANCE if dtypes & {torch.bfloat16, torch.float16} else _TOLERANCE

    def validate(self, batch_signature: Signature, step_count: int = _STEP_COUNT, pad_token_id: int = 0) -> None:
        """Eager PyTorch gets batches of `batch_signature`, and the trace gets them padded to its own signature."""
        for integers in (range(2), range(1, 2), range(1)):
            errors = list(self._measure_errors(batch_signature, integers, step_count, pad_token_id))
            if len(errors) == step_count:
                self._integers = integers
                if not all(error <= self._tolerance for error in errors):
                    raise NotBatchable("its trace differs from eager PyTorch", "Remove hidden state or randomness")
                return
        location = next((check.message for check in self._trace.checks if check.is_assumption), "")
        raise NotBatchable("loss is not finite or takes another branch on synthetic input", "Use torch.where", location)

    def validate_token_padding(self, pad_token_id: int) -> None:
        """Padded tokens' embeddings must change no bit of the result, and the padded length nothing but rounding."""
        signature, recorder = self._signature, self._tracer.create_recorder()
        self._tolerance /= 4
        for length in (2, signature.length - 1):
            self.validate(signature.with_length(length), 1, pad_token_id)
        offsets: dict[Value, Tensor] = {}

        def perturb(node: Node, arguments: dict[str, Any]) -> Any:
            if node.op is not aten.embedding.default or node.output.shape[:-1] != (signature.size, signature.length):
                return None
            offset = torch.rand(node.output.shape, generator=torch.Generator().manual_seed(0), dtype=node.output.dtype)
            offsets[value := Value.like(offset)] = offset.index_fill(1, torch.arange(2), 0)
            return recorder.call(torch.add, recorder.builder.add(node.op, arguments, node.output), value)

        trace, results = Rewriter(recorder).rewrite(self._trace, perturb), []
        tensors = create_synthetic_batch(short := signature.with_length(2), self._device, 0, self._integers)
        batch = pad_tokens(short, tensors, signature.length, pad_token_id)
        for scale in (0, 1):
            self._program = None
            self._trace = replace(
                trace, constants=trace.constants | {value: each * scale for value, each in offsets.items()}
            )
            results.append(self._run_trace(batch, 0, signature.size))
        if not offsets or not all(torch.equal(results[0][value], results[1][value]) for value in trace.outputs):
            raise NotBatchable("the model reads masked tokens", "Apply the attention_mask")

    def _measure_errors(self, signature: Signature, integers: range, count: int, pad_token_id: int) -> Iterator[float]:
        """Stops early if these integers are not valid input."""
        local, trace, request = self._local, self._trace, self._tracer.request
        self._reset_weights()
        trainer = self._tracer.bind_trainer(request.replica.reset())
        trainer.context.random_key, trainer.context.global_parameters = 0, self._starts
        for step in range(count):
            tensors = padded = create_synthetic_batch(signature, self._device, step, integers)
            if signature.length != self._signature.length:
                padded = pad_tokens(signature, padded, self._signature.length, pad_token_id)
            if signature.size != self._signature.size:
                padded = pad_examples(padded, self._signature.size)
            # The trace runs first, because on CUDA an invalid index in eager code would end the process.
            actual = self._run_trace(padded, derive_step_key(0, step), signature.size)
            if not all(actual[check.condition].all() for check in trace.checks):
                return
            batch = signature.build_batch(tensors, _reject_read)
            gradients = dict(zip(local.trainable_names, compute_gradients(trainer, local, batch), strict=True))
            if not math.isfinite(norm := _compute_norm(list(gradients.values()))):
                return
            differences = [
                actual[trace.gradients[name]] - each if name in trace.gradients else each
                for name, each in gradients.items()
            ]
            errors, buffers = [_compute_norm(differences) / (norm + 1e-12)], named_tensors(local.module)
            for name, value in trace.buffers.items():
                errors.append(
                    _compute_norm([actual[value].float() - buffers[name].float()])
                    / (_compute_norm([buffers[name]]) + 1e-3)
                )
            yield max(errors)
            for name, gradient in gradients.items():
                local.tensors[name].detach().sub_(gradient, alpha=0.01 / (norm + 1e-12))

    def _reset_weights(self) -> None:
        self._local.replica.reset()
        generator = torch.Generator(self._device).manual_seed(0)
        for name in self._local.trainable_names:
            weight = self._local.tensors[name].detach()
            bound = math.prod(weight.shape[1:]) ** -0.5 if weight.numel() else 1
            self._starts[name] = (
                weight.uniform_(
                    -bound if weight.ndim > 1 else 0.1, bound if weight.ndim > 1 else 0.5, generator=generator
                )
                * 0.9
            )

    def _run_trace(self, batch: Sequence[Tensor], key: int, size: int) -> dict[Value, Tensor]:
        trace, tensors = self._trace, named_tensors(self._local.module)
        inputs = {**trace.constants, **dict(zip(trace.batch, batch, strict=True))}
        inputs |= {value: tensors[name] for name, value in trace.tensors.items()}
        inputs |= {value: self._starts[name] for name, value in trace.global_parameters.items()}
        inputs |= {trace.key: torch.tensor(key), trace.size: torch.tensor(size)}
        inputs = {value: tensor.detach().to(self._device)[None] for value, tensor in inputs.items()}
        with replay_mode(self._device):
            self._program = self._program or Program(trace.nodes, inputs, trace.outputs, self._device)
            return {value: row[0].clone() for value, row in zip(trace.outputs, self._program.run(inputs), strict=True)}


def _reject_read() -> Any:
    raise NotBatchable("loss reads a field that is no tensor", "Convert it to a tensor in collate")


def _compute_norm(tensors: Sequence[Tensor]) -> float:
    return float(torch.stack([tensor.float().norm() for tensor in tensors]).norm())
