"""Traces `loss` and its gradient on fake tensors. User code sees no client's values here."""

import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from feddl_torch.context import Context
from feddl_torch.counter_random import CounterRandom
from feddl_torch.engine.decompositions import FUNCTION_DECOMPOSITIONS
from feddl_torch.engine.graph import Node, Trace, Value, remove_dead_nodes
from feddl_torch.engine.recorder import Recorder, find_user_location
from feddl_torch.engine.request import NotBatchable, Request, raise_if_out_of_memory
from feddl_torch.engine.signature import Signature
from feddl_torch.errors import one_line
from feddl_torch.randomness import OutsideDraws, global_streams_preserved
from feddl_torch.reachability import find_tensors, fingerprint_state
from feddl_torch.replica import copy_attributes, copy_gradient_hooks, copy_model
from feddl_torch.shared_state import SharedState
from feddl_torch.trainer import ClientTrainer, bind, training_loss
from feddl_torch.weights import dense_buffers, trainable

_USE_BUFFER = "Store the state in a buffer"


class _TracingContext(Context):
    """Stands for every client, and reports reads of the round."""

    on_read: Callable[[str], None]
    reject: Callable[[str, str], NoReturn]

    @property
    def round(self) -> int:
        self.on_read("round")
        return self._round

    @property
    def client_id(self) -> int:
        self.reject("loss uses self.context.client_id or self.context.generator", "Add the value in collate")


class _CallLog(TorchFunctionMode):
    """Applies the decompositions that need autograd, and logs the torch functions that user code calls."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise NotBatchable("loss converts a tensor to Python values", "Use tensor operations")
        result = FUNCTION_DECOMPOSITIONS.get(func, func)(*args, **kwargs)
        if result is NotImplemented and func in FUNCTION_DECOMPOSITIONS:
            result = func(*args, **kwargs)
        if func is not torch._assert:
            self.calls.append((getattr(func, "__qualname__", ""), *_describe((args, tuple(kwargs.values()), result))))
        return result


def _describe(item: Any) -> list[Any]:
    """Scalars as they are, and tensors by their rank."""
    if isinstance(item, (tuple, list, slice)):
        children = (item.start, item.stop, item.step) if isinstance(item, slice) else item
        return [leaf for child in children for leaf in _describe(child)]
    return [item if isinstance(item, (int, float, str)) else getattr(item, "ndim", None)]


class Tracer:
    """Traces are valid while `is_current` holds.

    Attributes:
        request: The current round's request.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        # Otherwise a fake tensor gives DLPack and extensions a null pointer.
        with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._state = self._fingerprint(request)
        self._round_values: dict[str, float] = {}
        self._rejection: NotBatchable | None = None

    @staticmethod
    def _fingerprint(request: Request) -> object:
        device_type = request.layout.device.type
        autocast = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
        return fingerprint_state(request.trainer, request.model), autocast, torch.get_default_dtype(), dict(os.environ)

    def is_current(self, request: Request) -> bool:
        """Whether every Python value that the traced code read, or could have read, is unchanged."""
        values = {"round": request.round, "lr": request.learning_rate}
        return self._round_values.items() <= values.items() and self._state == self._fingerprint(request)

    def create_recorder(self) -> Recorder:
        return Recorder(self._fake_mode, self.request.layout.device)

    def create_fake(self, tensor: Tensor) -> Tensor:
        with self._fake_mode:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
            return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake

    def _reject(self, reason: str, remedy: str) -> NoReturn:
        # User code may catch the exception, so it is also kept.
        self._rejection = NotBatchable(reason, remedy)
        raise self._rejection

    def _note_read(self, name: str) -> float:
        self._round_values[name] = self.request.round if name == "round" else self.request.learning_rate
        return self._round_values[name]

    def bind_trainer(self, trainer: ClientTrainer, *, is_trace: bool = False) -> ClientTrainer:
        """A copy that stands for every client. For a trace, reads of `lr` and the round are recorded."""
        request = self.request
        context = _TracingContext(
            round=request.round, client_id=0, seed=0, model=request.model, device=request.layout.device
        )
        context.on_read, context.reject = lambda name: None, self._reject
        bound = bind(trainer, context)
        if is_trace:
            context.on_read = self._note_read  # type: ignore[assignment]
            namespace = {"lr": property(lambda _: self._note_read("lr")), "__module__": type(bound).__module__}
            bound.__class__ = type(type(bound).__name__, (type(bound),), namespace)
        return bound

    @contextmanager
    def isolate_user_code(self) -> Iterator[None]:
        """Undo the body's side effects, and turn them and any exception into `NotBatchable`."""
        request, draws, self._rejection = self.request, OutsideDraws(), None
        shared = SharedState(request.trainer, request.model, ignored_ids=request.model_tensor_ids)
        try:
            with global_streams_preserved(request.layout.device), warnings.catch_warnings(action="ignore"):
                draws.watch()
                with torch.enable_grad(), torch.compiler.set_stance("force_eager"), sdpa_kernel(SDPBackend.MATH):
                    yield
                if self._rejection:
                    raise self._rejection
                if draws.happened():
                    raise NotBatchable("loss draws from NumPy or `random`", "Use torch.rand or torch.randn")
            if path := shared.changed():
                raise NotBatchable(f"loss changes {path}", "Store state in a buffer, and draw with torch.rand")
        except Exception as error:
            raise explain_failure(self._rejection or error) from error
        finally:
            shared.restore()
            torch.clear_autocast_cache()

    def trace(self, signature: Signature, *, calls_only: bool = False) -> Trace:
        """With `calls_only`, there is no backward pass and no check for state between steps."""
        request = self.request
        with self.isolate_user_code():
            held = [
                [(tensor, self.create_fake(tensor)) for tensor in find_tensors(root) if tensor.layout == torch.strided]
                for root in (request.model, request.trainer)
            ]
            model_memo, trainer_memo = ({id(tensor): fake for tensor, fake in pairs} for pairs in held)
            model = copy_model(request.model, model_memo)
            trainer = self.bind_trainer(copy_attributes(request.trainer, trainer_memo), is_trace=True)
            for parameter, fake in held[0]:
                copy_gradient_hooks(fake, parameter)
            if calls_only:
                return self._record_step(model, trainer, [*held[0], *held[1]], signature, backward=False)
            states = [_fingerprint_copies(model, trainer), _fingerprint_copies(model, trainer)]
            traces: list[Trace] = []
            # A value that is set once, such as a Hugging Face model's problem_type, reaches a fixed point.
            while not traces or (states[-1] != states[-2] and states[0] == states[1]):
                if len(traces) == 2:
                    raise NotBatchable("loss changes an attribute or a generator at each step", _USE_BUFFER)
                traces.append(self._record_step(model, trainer, [*held[0], *held[1]], signature, backward=True))
                states.append(_fingerprint_copies(model, trainer))
            if len({tuple(map(_describe_node, trace.nodes)) for trace in traces}) > 1:
                raise NotBatchable("the first step differs from later steps", _USE_BUFFER)
            return traces[0]

    def _record_step(
        self, model: nn.Module, trainer: ClientTrainer, held: Any, signature: Signature, *, backward: bool
    ) -> Trace:
        recorder, device, log = self.create_recorder(), self.request.layout.device, _CallLog()
        if not backward:
            recorder.decompositions = {}
        parameters, buffers = trainable(model), dense_buffers(model)
        for tensor, fake in held:
            recorder.bind_read_only(fake, tensor)
        tensors = {name: recorder.bind_read_only(fake) for name, fake in parameters.items()}
        tensors |= {name: recorder.bind(fake) for name, fake in buffers.items()}
        originals = trainable(self.request.model)
        with self._fake_mode:
            starts = trainer.context.global_parameters = {
                name: parameters[name].new_empty(each.shape) for name, each in originals.items()
            }
            batch_tensors = [spec.allocate(device) for spec in signature.specs]
        start_values = {name: recorder.bind_read_only(starts[name], each) for name, each in originals.items()}
        batch_values, key = list(map(recorder.bind, batch_tensors)), Value((), torch.int64)
        remedy = "Convert it to a tensor in collate"
        batch = signature.build_batch(
            batch_tensors, lambda: self._reject("loss reads a field that is no tensor", remedy)
        )

        def run_step(key: Tensor) -> tuple[Tensor, Any]:
            torch.clear_autocast_cache()
            with CounterRandom(0, device, key):
                with log:
                    loss = training_loss(trainer, model, batch)
                gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True) if backward else ()
            return loss.reshape(()), gradients

        loss, gradients = recorder.call(run_step, key)
        recorder.verify_bindings()
        if any(parameter.grad is not None for parameter in parameters.values()):
            raise NotBatchable("loss calls backward itself", "Return the sum of the losses")
        if backward and not any(gradients):
            raise NotBatchable("loss does not depend on the model's copy", "Use its `model` argument")
        if not all(parameter.requires_grad for parameter in parameters.values()):
            raise NotBatchable("loss switches requires_grad off", "Use detach")
        updated = {name: recorder.read(fake) for name, fake in dense_buffers(model).items() if name in buffers}
        if any(value.shape != tensors[name].shape for name, value in updated.items()):
            raise NotBatchable("loss resizes a buffer", "Run the model once before training")
        trace = Trace(
            nodes=recorder.builder.nodes,
            batch=batch_values,
            key=key,
            size=Value((), torch.int64),
            tensors=tensors,
            constants=recorder.constants,
            global_parameters=start_values,
            loss=loss,
            gradients={name: value for name, value in zip(parameters, gradients, strict=False) if value},
            buffers={name: value for name, value in updated.items() if value is not tensors[name]},
            checks=recorder.checks,
            calls=log.calls,
        )
        nodes = remove_dead_nodes(trace.nodes, trace.outputs)
        inputs = {value for node in nodes for value in node.inputs} - set(start_values.values())
        if self.request.private and not set(originals.values()).isdisjoint(map(trace.constants.get, inputs)):
            # Validation will read the global model through a closure, so its verdict holds for this round only.
            self._note_read("round")
        return replace(trace, nodes=nodes)


def _describe_node(node: Node) -> str:
    return f"{node.op}{node.arguments}"


def _fingerprint_copies(model: nn.Module, trainer: ClientTrainer) -> object:
    attributes = {name: value for name, value in vars(trainer).items() if not isinstance(value, Context)}
    return fingerprint_state(model, attributes, tensor_identity=False)


def explain_failure(error: Exception) -> NotBatchable:
    raise_if_out_of_memory(error)
    if isinstance(error, Warning):
        raise error
    location = find_user_location(reversed(list(traceback.walk_tb(error.__traceback__))))
    if isinstance(error, NotBatchable):
        return NotBatchable(error.reason, error.remedy, error.location or location)
    if isinstance(error, DynamicOutputShapeException):
        return NotBatchable("a tensor's shape depends on values", "Multiply by a mask instead of indexing", location)
    return NotBatchable(f"tracing fails with {one_line(error)}", "Use only tensor operations in loss", location)
