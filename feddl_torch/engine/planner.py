"""Decides which step each of a client's batches runs on, from that client's own signatures and public inputs.

Every cached result is a function of its key, so the order in which clients arrive changes nothing.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feddl_torch.engine.batching import Batch, get_batch_budget
from feddl_torch.engine.graph import Trace
from feddl_torch.engine.masking import MaskingPass, NotMaskable, have_matching_calls
from feddl_torch.engine.optimizers import OptimizerSpec, inspect_optimizer
from feddl_torch.engine.parameters import plan_parameters
from feddl_torch.engine.program import get_kernel_settings
from feddl_torch.engine.request import NotBatchable, Request
from feddl_torch.engine.rewriting import add_range_checks
from feddl_torch.engine.signature import Signature, pad_examples, pad_tokens
from feddl_torch.engine.slots import Slots, exceeds_memory_budget
from feddl_torch.engine.step import StepBuilder
from feddl_torch.engine.tracing import Tracer, explain_failure
from feddl_torch.engine.validation import Validator
from feddl_torch.engine.widths import Population, StepCost, choose_width, estimate_cost, plan_tiers
from feddl_torch.precision import at_least_float32
from feddl_torch.trainer import overrides, steps_of
from feddl_torch.weights import copy_all, dense_buffers, trainable

# Lazy clients declare no sizes, so their step counts are assumed to be spread evenly over these.
_LAZY_STEP_COUNTS = (1, 2, 4, 8, 16, 32)
# Lengths are private, so each bucket is assumed to hold this fraction of the clients.
_BUCKET_FRACTION = 0.5
# And each length this fraction of DP-SGD's examples.
_LENGTH_FRACTION = 0.125
_MAX_SHAPES = 16


class StepKey(NamedTuple):
    """Identifies a vectorized step.

    Attributes:
        step_count: The most steps that its clients take, or `None` if there is no limit.
        is_portable: Its clients also run other steps, so all of them store the same state.
    """

    signature: Signature
    is_masked: bool
    step_count: int | None
    width: int
    is_portable: bool = False


def _memoize[Method: Callable[..., Any]](method: Method) -> Method:
    """Cache results in the planner. An exception is never a client's, so it is cached as `NotBatchable`."""

    @wraps(method)
    def call(planner: Planner, *args: Hashable) -> Any:
        key = method, *args
        if key not in planner.cache:
            try:
                planner.cache[key] = method(planner, *args)
            except Exception as error:
                planner.cache[key] = explain_failure(error)
        if isinstance(result := planner.cache[key], NotBatchable):
            raise result.with_traceback(None)
        return result

    return call  # type: ignore[return-value]


class Planner:
    """Holds traces and steps for as long as `begin_round` returns true."""

    def __init__(self, request: Request, population: Population, max_width: int | None, compile: bool) -> None:
        self.cache: dict[Hashable, Any] = {}
        self._tracer, self._population = Tracer(request), population
        self._max_width, self._compile = max_width or math.inf, compile
        self._layout, self._settings = request.layout, get_kernel_settings()
        self._slots: OrderedDict[StepKey, Slots] = OrderedDict()
        self._prepared: set[StepKey] = set()
        self._shapes: set[Signature] = set()
        self.optimizer, self._learning_rates = inspect_optimizer(self._tracer)
        self._tensors: dict[str, Tensor] = dense_buffers(request.model) | {
            name: weight.detach().to(at_least_float32(weight.dtype), copy=True, memory_format=torch.contiguous_format)
            for name, weight in trainable(request.model).items()
        }

    def begin_round(self, request: Request) -> bool:
        """Load the round's learning rates. Returns false if a new planner is needed."""
        is_current = request.layout is self._layout and self._settings == get_kernel_settings()
        if not (is_current and self._tracer.is_current(request)):
            return False
        self._tracer.request = request
        optimizer, self._learning_rates = inspect_optimizer(self._tracer)
        self._prepared.clear()
        return optimizer == self.optimizer

    @property
    def weights(self) -> list[Tensor]:
        return [self._tensors[name] for name in self._layout.parameter_names]

    def load_weights(self, weights: Sequence[Tensor]) -> None:
        copy_all(self.weights, weights)

    def get_slots(self, key: StepKey) -> Slots:
        if key not in self._prepared:
            if key not in self._slots:
                self._slots[key] = self._build_slots(key)
                # Only a failure stays in the cache, so that steps can be evicted.
                self.cache.popitem()
            self._slots[key].begin_round(self._learning_rates)
            self._slots.move_to_end(key)
            self._prepared.add(key)
            while exceeds_memory_budget(self._slots.values()):
                self._prepared.discard(self._slots.popitem(last=False)[0])
        return self._slots[key]

    @_memoize
    def _build_slots(self, key: StepKey) -> Slots:
        trace, optimizer = self._get_checked_trace(key.signature, key.is_masked), self.get_optimizer(key.is_portable)
        parameters = plan_parameters(trace, self._layout.parameter_names, optimizer, key.step_count)
        buffer_names = trace.tensors.keys() - self._layout.parameter_names if key.is_portable else trace.buffers
        step = StepBuilder(self._tracer.create_recorder(), trace, parameters, optimizer, sorted(buffer_names))
        return Slots(step, key.signature, key.width, self._tensors, self._layout, self._compile)

    def get_optimizer(self, is_portable: bool) -> OptimizerSpec:
        """Adam counts each parameter's own steps, which differ where only some signatures use the parameter."""
        has_adam = any(rule and rule.betas for rule in self.optimizer.rules or ())
        return self.optimizer._replace(rules=None) if is_portable and has_adam else self.optimizer

    @_memoize
    def _get_trace(self, signature: Signature) -> Trace:
        return self._tracer.trace(signature)

    @_memoize
    def _get_checked_trace(self, signature: Signature, is_masked: bool) -> Trace:
        trace, size = self._get_trace(signature), signature.size
        if is_masked:
            larger = self._get_trace(signature.with_size(size + 1))
            try:
                trace = MaskingPass(trace, larger, size, self._tracer.create_recorder()).apply()
            except NotMaskable:
                raise NotBatchable("examples meet in more than sums and means", "Use equal batches") from None
        trace = add_range_checks(trace, self._tracer.create_recorder())
        with self._tracer.isolate_user_code():
            # A masked trace is validated on the shortest batch that BatchNorm does not make ill-conditioned.
            short = signature.with_size(min(size, max(4, size // 2))) if is_masked else signature
            Validator(self._tracer, trace, signature).validate(short)
        return trace

    @_memoize
    def _can_mask(self, signature: Signature, size: int) -> bool:
        """Whether the masked trace of `signature` gives the result for `size` examples."""
        with suppress(NotBatchable):
            self._get_checked_trace(signature, True)
            calls = {
                each: self._get_trace(signature.with_size(each)).calls for each in (signature.size, signature.size + 1)
            }
            return size == signature.size or have_matching_calls(
                calls | {size: self._tracer.trace(signature.with_size(size), calls_only=True).calls}
            )
        return False

    @_memoize
    def _can_pad_tokens(self, signature: Signature) -> bool:
        """Whether masked tokens change nothing."""
        with suppress(NotBatchable):
            trace = self._get_checked_trace(signature, False)
            with self._tracer.isolate_user_code():
                Validator(self._tracer, trace, signature).validate_token_padding(self._get_config("pad_token_id") or 0)
            return True
        return False

    def _get_config(self, name: str) -> Any:
        configs = (vars(module).get("config") for module in self._tracer.request.model.modules())
        return next((getattr(config, name) for config in configs if hasattr(config, name)), None)

    @_memoize
    def _get_bucket(self, length: int) -> int:
        """The next of 8, 16, 24, 32, 48, 64, 96, ..., within the model's positions."""
        step = max(8, 2 ** ((length - 1).bit_length() - 2))
        return max(length, min(math.ceil(length / step) * step, self._get_config("max_position_embeddings") or 2**31))

    def pad_to_bucket(self, batches: Sequence[Batch], client_size: int) -> bool:
        """Pad all batches to the bucket of the longest, if an attention mask makes that exact."""
        if not all(batch.signature.length and batch.signature.size for batch in batches):
            return False
        length = self._get_bucket(max(batch.signature.length for batch in batches))
        size = max(self._get_padded_size(client_size), *(batch.signature.size for batch in batches))
        if not all(self._can_pad_tokens(batch.signature.with_length(length).with_size(size)) for batch in batches):
            return False
        pad_token_id = self._get_config("pad_token_id") or 0
        for batch in batches:
            batch.tensors = pad_tokens(batch.signature, batch.tensors, length, pad_token_id)
            batch.signature = batch.signature.with_length(length)
        return True

    @_memoize
    def _get_padded_size(self, client_size: int) -> int:
        """The largest batch size of the population, or a power of two for clients with less than half of it."""
        request = self._tracer.request
        if request.gradients:
            return 1
        limit = min(request.trainer.batch_size or math.inf, max(self._population.size_fractions, default=math.inf))
        size = min(client_size, request.trainer.batch_size or client_size)
        return int(max(size, limit) if limit <= max(16, 2 * size) else max(8, 2 ** (size - 1).bit_length()))

    @_memoize
    def _describe_peers(self, padded_size: int) -> tuple[dict[int, float], dict[int, float]]:
        """The fractions of the population with this padded size, by step count and by size of a short batch."""
        trainer, steps, short_sizes = (
            self._tracer.request.trainer,
            defaultdict[int, float](float),
            defaultdict[int, float](float),
        )
        for size, fraction in self._population.size_fractions.items():
            if self._get_padded_size(size) == padded_size:
                steps[count := steps_of(trainer, size)] += fraction
                if size % padded_size and count * padded_size > size:
                    short_sizes[size % padded_size] += fraction
        if not steps:
            for count in _LAZY_STEP_COUNTS:
                steps[min(count * trainer.epochs, trainer.max_steps or count * trainer.epochs)] += 1 / len(
                    _LAZY_STEP_COUNTS
                )
            short_sizes.update(dict.fromkeys(range(1, padded_size), 1 / padded_size))
        return steps, short_sizes

    @_memoize
    def _get_cost(self, signature: Signature, step_count: int | None) -> StepCost:
        trace = self._get_trace(signature)
        parameters = plan_parameters(trace, self._layout.parameter_names, self.optimizer, step_count)
        cost = estimate_cost(trace, parameters, self._layout.device)
        return cost._replace(max_width=int(min(cost.max_width, self._max_width)))

    @_memoize
    def get_example_key(self, signature: Signature, client_size: int, may_vary: bool = False) -> StepKey:
        """For DP-SGD, whose cohort is a Poisson batch of one client's examples."""
        expected = min(client_size, self._tracer.request.trainer.batch_size or client_size)
        examples = Population(cohort_size=expected, sample_rate=expected / client_size, is_poisson=True)
        return StepKey(
            signature,
            False,
            1,
            choose_width(self._get_cost(signature, 1), examples, {1: _LENGTH_FRACTION if may_vary else 1.0})[0],
        )

    @_memoize
    def _get_keys(self, signatures: tuple[Signature, ...], client_size: int, step_count: int) -> list[StepKey]:
        padded_size = self._get_padded_size(client_size)
        short_sizes = self._describe_peers(padded_size)[1]
        targets = []
        for signature in signatures:
            padded = signature.with_size(padded_size)
            is_masked = (
                bool(short_sizes) and 0 < signature.size <= padded_size and self._can_mask(padded, signature.size)
            )
            targets.append((padded, True) if is_masked else (signature, False))
        is_portable = len(set(targets)) > 1
        keys = []
        for signature, is_masked in targets:
            if signature.size in short_sizes:
                limit = 1 if step_count == 1 else None
                width = choose_width(
                    self._get_cost(signature, limit), self._population, {1: short_sizes[signature.size]}
                )[0]
            else:
                tiers = self._get_tiers(signature, padded_size, is_portable)
                limit, width = next((tier for tier in tiers if step_count <= tier.step_count), (None, tiers[-1].width))
            keys.append(StepKey(signature, is_masked, None if is_portable else limit, width, is_portable))
        return keys

    @_memoize
    def _get_tiers(self, signature: Signature, padded_size: int, is_portable: bool) -> Any:
        steps = self._describe_peers(padded_size)[0]
        if signature.length and overrides(self._tracer.request.trainer, "collate"):
            steps = {count: fraction * _BUCKET_FRACTION for count, fraction in steps.items()}
        return plan_tiers(
            lambda count: self._get_cost(signature, None if is_portable else count), self._population, steps
        )

    def is_worthwhile(self, key: StepKey) -> bool:
        """In a single slot, a step that is mostly arithmetic gains nothing on the sequential engine's fused kernels."""
        return key.width > 1 or (cost := self._get_cost(key.signature, key.step_count)).per_slot < cost.per_call

    def is_rare(self, batches: Sequence[Batch], client_size: int) -> bool:
        """Whether the client has only short batches that need a trace of their own, which no other would share."""
        signature, padded_size = batches[0].signature, self._get_padded_size(client_size)
        count = self._describe_peers(padded_size)[1].get(signature.size, math.inf) * self._population.cohort_size
        return count < 2 and not self._can_mask(signature.with_size(padded_size), signature.size)

    @_memoize
    def _get_shape(self, signature: Signature) -> Signature:
        return signature.with_size(0)

    def _count_shapes(self, signatures: Sequence[Signature]) -> None:
        """Each shape costs a trace and slots. Under DP, other clients' shapes must not decide a client's engine."""
        request, shapes = self._tracer.request, set(map(self._get_shape, signatures))
        if len(self._shapes) >= _MAX_SHAPES and not shapes <= self._shapes:
            error = NotBatchable(f"batches have over {_MAX_SHAPES} shapes", "Pad them to a few fixed shapes")
            if not request.private:
                raise error
            request.failures.warn_once("shapes", f"Training may be slow, as {error}, or set engine='sequential'.")
        self._shapes |= shapes

    def assign_steps(self, batches: Sequence[Batch], client_size: int, is_ragged: bool) -> list[StepKey]:
        """The step of each batch. Short batches are padded in place, and keep their signatures."""
        signatures = tuple(dict.fromkeys(batch.signature for batch in batches))
        if self._tracer.request.gradients:
            has_tokens = any(len(spec.shape) > 1 and not spec.dtype.is_floating_point for spec in signatures[0].specs)
            return [self.get_example_key(signatures[0], client_size, is_ragged or has_tokens)]
        self._count_shapes(signatures)
        keys = dict(zip(signatures, self._get_keys(signatures, client_size, len(batches)), strict=True))
        if nbytes := sum(tensor.nbytes for batch in batches if not batch.indices for tensor in batch.tensors):
            limit = 2 ** max(0, (get_batch_budget(self._layout.device) // nbytes).bit_length() - 1)
            keys = {signature: key._replace(width=min(key.width, limit)) for signature, key in keys.items()}
        steps = [keys[batch.signature] for batch in batches]
        for batch, key in zip(batches, steps, strict=True):
            if batch.signature != key.signature and batch.indices is None:
                batch.tensors = pad_examples(batch.tensors, key.signature.size)
            elif batch.signature != key.signature and batch.indices:
                batch.indices = (batch.indices * key.signature.size)[: key.signature.size]
        return steps
