"""What a running model has put off, and the choice of what to compute when something is needed."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_inference_mode_enabled
from torch._C import _are_functorch_transforms_active, _is_fwd_grad_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from edgefuse.compiler import autograd
from edgefuse.compiler.codegen.blocks import needs_blocks
from edgefuse.compiler.ir import EDGE, TABLE
from edgefuse.compiler.program import Program
from edgefuse.compiler.trace import links
from edgefuse.compiler.trace.deferred import Deferred
from edgefuse.compiler.trace.ids import Ids, graphs_of, hint, label, storage_of, version_of
from edgefuse.compiler.trace.recording import Recording, upstream
from edgefuse.compiler.trace.report import Report
from edgefuse.compiler.trace.values import Form, Rows, Step, Use, Value
from edgefuse.context import is_tracing
from edgefuse.graph import Graph


class Launch(NamedTuple):
    program: Program
    graphs: Sequence[Graph]
    bytes_per_edge: int
    """Of the tensors that its steps would have made as they were written."""


_WIDEST_USUAL_VALUE = 64 * 64
_serials = itertools.count()
LISTENERS: list[Callable[[Launch], None]] = []


class AutogradState(NamedTuple):
    """A step is put off only in the state in which the recording began."""

    saved_tensor_hooks: Any
    is_inference: bool
    is_transformed: bool
    has_forward_grad: bool
    """It is off within the `forward` of an autograd function."""

    @classmethod
    def now(cls) -> "AutogradState":
        return cls._make(autograd_state())

    def holds(self) -> bool:
        return autograd_state() == self


def autograd_state() -> tuple[Any, bool, bool, bool]:
    """The fields of an `AutogradState`. It runs for every call that may be put off."""
    return (
        _top_saved_tensors_default_hooks(True),
        is_inference_mode_enabled(),
        forward_ad._current_level >= 0 or _are_functorch_transforms_active(),
        _is_fwd_grad_enabled(),
    )


class Pending:
    """The values of one call of a model, and the real tensors that they have yet to read."""

    def __init__(self, arguments: Sequence[Tensor], optimize: bool) -> None:
        self.state = AutogradState.now()
        self.is_traced = is_tracing()
        self.has_begun = self.has_products = False
        self.reports: tuple[Report, ...] = ()
        """Of the layers that are running."""
        self.ids: dict[Hashable, Ids] = {}
        self.edge_counts: set[Hashable] = set()
        """Of large graphs. A tensor with that many rows is taken for a per-edge input."""
        for each in arguments:
            if each.dtype in (torch.int32, torch.int64) and each.dim() == 2:
                self.note_edges(each.shape[1], each.device)
        self._arguments = [each for each in arguments if type(each) is Tensor]
        self._optimize = optimize
        self._values: list[weakref.ref[Value]] = []
        self._real: dict[int, weakref.ref[Value]] = {}
        """By the tensor's `id`."""
        self._saved: list[tuple[Any, list[int | None]]] = []
        """Each kernel's node, with the storage of each input that it has saved and not copied."""

    def note_edges(self, count: Any, device: torch.device) -> None:
        if needs_blocks(hint(count) or 0, _WIDEST_USUAL_VALUE, device):
            self.edge_counts.add(label(count))

    def live(self) -> list[Value]:
        """In the order in which they were made."""
        values = [
            value
            for ref in self._values
            if (value := ref()) and value.handle() is not None and value.tensor is None
        ]
        self._values = list(map(weakref.ref, values))
        return values

    def relatives(self, value: Value) -> list[Value]:
        """The other live values that share its memory, in the program as it was written."""
        if value.base is None and not value.has_views:
            return []
        root = value.base or value
        return [each for each in self.live() if each is not value and (each.base or each) is root]

    def value_of(self, tensor: Tensor) -> Value:
        if type(tensor) is Deferred:
            if tensor._value.tensor is None:
                return tensor._value
            tensor = tensor._value.tensor
        ref = self._real.get(id(tensor))
        value = ref() if ref else None
        if value is None or value.version != version_of(tensor):
            value = Value().hold(tensor)
            self._real[id(tensor)] = weakref.ref(value)
        return value

    def defer(
        self,
        rule: Any,
        operands: Sequence[Use],
        rows: Rows,
        form: Form,
        onto: Any = None,
        is_differentiable: bool = True,
        shape: tuple[Any, ...] | None = None,
    ) -> Deferred:
        """A handle for a new step's result. With `onto`, that handle stands for it from now on.

        Only a step that has no rows needs a `shape`.
        """
        requires_grad = is_cut = False
        for use in operands:
            if use[0].requires_grad:
                is_recorded = torch.is_grad_enabled() and not self.state.is_inference
                requires_grad = is_differentiable and is_recorded
                is_cut = not requires_grad
                break
        if shape is None:
            features, axis, length = form.features, form.axis, (rows.length,)
            shape = features[:axis] + length + features[axis:] if axis else length + features
        step = Step(rule, operands, rows, form, requires_grad, is_cut, self.reports, next(_serials))
        value, self.has_begun = Value(requires_grad, step, self, shape), True
        self._values.append(weakref.ref(value))
        if onto is None:
            handle = self._new_handle(value)
        else:
            onto._value.release()
            handle = _rebind(onto, self._new_handle(value))
        value.handle, handle._value = weakref.ref(handle), value
        return handle

    def _new_handle(self, value: Value) -> Any:
        if not value.requires_grad or self.is_traced:
            form = value.step.form
            handle = Tensor._make_wrapper_subclass(
                Deferred,
                value.shape,
                dtype=form.dtype,
                device=form.device,
                requires_grad=value.requires_grad,
            )
            torch._C._set_throw_on_mutable_data_ptr(handle)
            return handle
        if not torch._C._len_torch_dispatch_stack():
            return links.link(value).as_subclass(Deferred)
        with _disable_current_modes():  # an anchor would look like a large tensor
            return links.link(value).as_subclass(Deferred)

    def protect(self, tensor: Tensor) -> None:
        """Call it before `tensor` is written to. What has yet to be read from it is copied."""
        storage = storage_of(tensor)
        for key, ref in list(self._real.items()):
            value = ref()
            if value is None or value.tensor is None:
                del self._real[key]
            elif storage_of(value.tensor) == storage:
                del self._real[key]
                if type(handle := value.handle()) is Deferred and handle._value is value:
                    # In a trace a computed value keeps its handle, which must see the write.
                    handle._value = Value().hold(value.tensor)
                    handle._value.shape = value.shape
                    value.release()
                with torch.enable_grad():
                    value.hold(value.tensor.clone())
        for place, ids in list(self.ids.items()):
            if storage_of(ids.tensor) == storage:
                self.ids.pop(place).hold(ids.tensor.clone())
        for node, storages in self._saved:
            while storage in storages:
                place = storages.index(storage)
                storages[place] = None
                with contextlib.suppress(RuntimeError):  # a backward pass has freed it
                    node._raw_saved_tensors[place].register_hooks(_copy, _same)

    def close(self) -> None:
        """Computes what the model has returned or kept, in as few programs as it can."""
        while values := self.live():
            first, *others = values
            self.compute([first, *self._companions(first, others)] if others else values)
        self.ids.clear()
        self._saved.clear()
        self._arguments = []

    def _companions(self, first: Value, others: list[Value]) -> list[Value]:
        if not self._can_share_a_program(first):
            return []
        num_edges = label(first.step.rows.num_edges)
        return [
            value
            for value in others
            if label(value.step.rows.num_edges) == num_edges
            and self._can_share_a_program(value)
            and not any(each.is_live for each in value.frontier)
        ]

    def _can_share_a_program(self, value: Value) -> bool:
        return not (value.is_tapped or value.only_moves_data or self.relatives(value))

    def compute(self, values: list[Value], is_captured: bool = False) -> None:
        """See links.py for what it means to be captured."""
        with torch._C.DisableTorchFunction():
            if autograd_state() == self.state:
                self._compute(values, is_captured)
                return
            now = AutogradState.now()
            is_in_a_function = not (now.has_forward_grad or now.is_inference)
            with self._as_at_the_start(now):
                self._compute(
                    values, is_captured or (self.state.has_forward_grad and is_in_a_function)
                )

    def _compute(self, values: list[Value], is_captured: bool) -> None:
        first = values[0]
        if relatives := self.relatives(first):
            self._compute_alone(first.base or first, is_captured)
            for value in (*relatives, first):
                self._replay(value, is_captured)
        elif len(values) > 1:
            self._launch(values, is_captured)
        else:
            self._compute_alone(first, is_captured)
        for value in () if is_captured else self.live():
            if not value.is_tapped and any(each.has_left_its_anchor for each in value.frontier):
                with torch.enable_grad():
                    _rebind(value.handle(), self._new_handle(value))

    def _compute_alone(self, value: Value, is_captured: bool) -> None:
        if value.only_moves_data:
            self._replay(value, is_captured)
        elif is_captured or value.is_tapped:
            self._launch([value], is_captured)
        elif self.is_traced:
            values = [value, *self._siblings(value)]
            self._launch([*values, *self._with_the_same_products(values)], is_captured)
        else:
            while self.has_products and (kept := self._next_to_keep(value)):
                self.compute([kept])
            self._launch([value, *self._siblings(value)], is_captured)

    def _with_the_same_products(self, values: list[Value]) -> list[Value]:
        """In a traced graph, what is live has a use to come, and no hook can see its gradient."""
        if not self.has_products:
            return []
        products = _products_behind([value.step for value in values])
        return [
            each
            for each in self.live()
            if each not in values
            and each.step.rows.kind is EDGE
            and self._can_share_a_program(each)
            and _products_behind([each.step]) & products
        ]

    def _next_to_keep(self, value: Value) -> Value | None:
        """A result of products on the way to `value`, which would likely be computed twice.

        A variable may only linger, so it takes a sign: the edges have state as wide, or it has been
        computed before.
        """
        inner = upstream([value.step])
        for each in self.live():
            if each in inner and each.step.rows.kind is EDGE:
                steps = [each.step, *(behind.step for behind in upstream([each.step]))]
                if any(step.product_at for step in steps) and (
                    each.is_tapped or _widest_input(steps) >= each.step.form.size
                ):
                    return each
        return None

    def _siblings(self, value: Value) -> list[Value]:
        """Other tables that the same pass can reduce, and that will likely be asked for next."""
        chosen, ids = [value], value.step.rows.ids
        for other in reversed(self.live()) if ids else ():
            is_alike = other.step.rows.ids is ids and other is not value
            if is_alike and self._can_share_a_program(other):
                inner = upstream([each.step for each in (*chosen, other)])
                if not any(each in inner for each in (*chosen, other)):
                    chosen.append(other)
        return chosen[1:]

    def _replay(self, value: Value, is_captured: bool) -> Tensor:
        """By PyTorch's own operation."""
        if value.tensor is not None:
            return value.tensor
        step = value.step
        assert step.as_written is not None
        operands = [self._replay(operand, is_captured) for operand, _, _ in step.operands]
        with torch.set_grad_enabled(step.requires_grad):
            result = step.as_written(*operands)
            if any(result is each for each in operands):
                result = result.view_as(result)
        return self._deliver(value, result, is_captured)

    def _launch(self, values: list[Value], is_captured: bool) -> None:
        steps = [value.step for value in values]
        recording = Recording(steps)
        keeps_anchor = is_captured or values[0].is_tapped
        is_trained = not keeps_anchor and any(step.requires_grad for step in steps)
        program, inputs = recording.program(is_trained), recording.tensors()
        graphs = graphs_of(recording.ids, self._optimize)
        taps = [
            each
            for each in recording.inner
            if each.handle() is not None and each.anchor is not None
        ]
        for tap in taps:
            tap.is_tapped = True
        detour = links.detour(values, [use[0] for use in recording.inputs], taps) if taps else None
        shapes = [value.shape for value in values]
        call = autograd.Invocation(
            program, graphs, recording.scalars, shapes, recording.axes, detour
        )
        saved = program.saved_inputs if is_trained and not self.is_traced else []
        with torch.set_grad_enabled(is_trained):
            for slot in saved:
                if recording.inputs[slot][1] is TABLE and self._may_change(inputs[slot]):
                    inputs[slot] = inputs[slot].clone()
            outputs = autograd.apply(call, *inputs, *[tap.anchor for tap in taps])
        for output in outputs if saved else ():
            if node := output.grad_fn:
                self._saved.append((node, [storage_of(inputs[slot]) for slot in saved]))
                break
        for listener in LISTENERS:
            listener(Launch(program, graphs, recording.bytes_per_edge()))
        recording.report(program)
        for value, output in zip(values, outputs, strict=True):
            self._deliver(value, output, is_captured)

    def _may_change(self, table: Tensor) -> bool:
        """Unseen, before the backward pass reads it. A gather as written would not have kept it."""
        if self.state.saved_tensor_hooks or not table.requires_grad:
            return True
        return storage_of(table) in map(storage_of, self._arguments)

    def _deliver(self, value: Value, result: Tensor, is_captured: bool) -> Tensor:
        handle, anchor = value.handle(), value.anchor
        if anchor is not None and handle is not None and (is_captured or value.is_tapped):
            for each in value.frontier:
                each.is_tapped = True
            anchor.data = result.detach()
            result = anchor
        value.has_left_its_anchor = anchor is not None and result is not anchor
        if handle is not None and not self.is_traced:
            # The two objects trade places. Whatever captured the handle now holds the other one.
            torch._C._swap_tensor_impl(handle, result)
            del handle._value
            handle.__class__, result.__class__ = Tensor, Deferred
            vars(result)["_value"] = value
            result = handle
        if handle is not None or not value.requires_grad:
            value.forget_step()
        value.frontier, value.base, value.anchor = (), None, None
        self._real[id(result)] = weakref.ref(value.hold(result))
        return result

    @contextlib.contextmanager
    def _as_at_the_start(self, now: AutogradState) -> Iterator[None]:
        """A checkpoint or a transform that has begun since has no part in the steps before it."""
        if now[:3] == self.state[:3]:
            yield
            return
        with contextlib.ExitStack() as stack:
            if now.saved_tensor_hooks != self.state.saved_tensor_hooks:
                hooks = self.state.saved_tensor_hooks or (Tensor.detach, _same)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            stack.enter_context(torch.inference_mode(self.state.is_inference))
            stack.enter_context(temporarily_clear_interpreter_stack())
            yield


def _products_behind(steps: Sequence[Step]) -> set[Step]:
    return {
        each for each in (*steps, *(value.step for value in upstream(steps))) if each.product_at
    }


def _widest_input(steps: Sequence[Step]) -> int:
    widths = [
        operand.tensor.numel() // operand.tensor.shape[axis]
        for step in steps
        for operand, kind, axis in step.operands
        if kind is EDGE and operand.tensor is not None
    ]
    return max(widths, default=0)


def _rebind(handle: Deferred, fresh: Deferred) -> Deferred:
    torch._C._swap_tensor_impl(handle, fresh)
    fresh._value = handle._value
    return handle


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _same(tensor: Tensor) -> Tensor:
    return tensor
