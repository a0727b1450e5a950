"""Writes a step's operations onto a tape, from fake tensors whose sizes are symbolic."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from edgefuse.compiler.trace.ids import labels, storage_of
from edgefuse.compiler.trace.report import users_line
from edgefuse.context import tracing_for_replay
from edgefuse.cuda_graphs.errors import CaptureError, NoRuleError
from edgefuse.cuda_graphs.padding.rewrites import rewritten
from edgefuse.cuda_graphs.padding.sizes import capacity_of, plain
from edgefuse.cuda_graphs.padding.tape import (
    Call,
    Memory,
    Read,
    Tape,
    Value,
    flat,
    mapped,
    run_as_traced,
)

aten = torch.ops.aten
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# BatchNorm's schemas do not say that it updates these in training.
_RUNNING_STATISTICS = ("running_mean", "running_var")
_CPU = torch.device("cpu")


def new_symbol(shapes: ShapeEnv, name: str, value: int, is_size: bool) -> Any:
    """PyTorch takes a size to be 2 or more."""
    source = ConstantSource(name)
    create = shapes.create_symbol if is_size else shapes.create_unspecified_symbol
    return shapes.create_symintnode(create(value, source, DimDynamic.DYNAMIC), hint=value)


def hint(number: Any) -> Any:
    return number.node.hint if isinstance(number, SYMBOLS) else number


class _GuardLog(list[Any]):
    """Notes the line at which the step made each assumption about its sizes."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def append(self, guard: Any) -> None:
        super().append(guard)
        self.lines.append(users_line())


class Tracer(TorchDispatchMode):
    """Computes nothing, but for the few operations behind an integer that the step reads."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.tape, self._device = Tape(), device
        self.refusal: Exception | None = None
        """Kept, since the step may catch it."""
        self.sizes: dict[str, int] = {}
        """What each symbol stands for in this call."""
        self._shapes, self._log = ShapeEnv(), _GuardLog()
        self._shapes.guards = self._log
        self._fakes = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self._examples: dict[Value, Tensor] = {}
        self._values: list[Value] = []
        self._outside: dict[int, Tensor] = {}
        self._memories: dict[int, tuple[Memory, Any]] = {}
        """By the storage, which is held so that its number is not used again."""
        self._sums: dict[sympy.Symbol, sympy.Expr] = {}
        self._known: dict[Any, Any] = {}
        is_cpu = device.type == "cpu"
        self._random = torch.default_generator if is_cpu else _generator_of(device)
        self._random_state = self._random.get_state()

    def symbol(self, value: int, is_size: bool) -> Any:
        symbol = new_symbol(self._shapes, f"size{len(self.sizes)}", value, is_size)
        self.sizes[symbol_of(symbol).name] = value
        return symbol

    def argument(self, example: Tensor, shape: Sequence[Any]) -> Tensor:
        with self._fakes:
            fake = torch.empty(shape, dtype=example.dtype, device=example.device)
        value = self._describe(fake)
        value.memory.is_callers, self._examples[value] = True, example.detach()
        return fake.requires_grad_(example.requires_grad)

    def value_of(self, tensor: Tensor) -> Value:
        return vars(self._fake(tensor))["_on_tape"]

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        random_state = self._random_state
        # Or `clip_grad_norm_` would launch kernels for one tensor at a time.
        _foreach_utils._foreach_supported_types.append(FakeTensor)
        try:
            with (
                torch.compiler.set_stance("force_eager"),
                torch.autograd.set_multithreading_enabled(False),
                torch.autograd._force_original_view_tracking(True),  # and not `as_strided`
                _without_cudnn(),
                enable_python_dispatcher(),
                tracing_for_replay(),
                self._fakes,
                self,
            ):
                yield
        finally:
            _foreach_utils._foreach_supported_types.remove(FakeTensor)
            self._random.set_state(random_state)

    def finish(self) -> dict[Any, str]:
        """Puts SymPy expressions on the tape. Returns what they must fulfil, each with its line."""
        for guard in self._log:
            self._learn(guard.expr)
        for value in self._values:
            value.shape = tuple(map(self.expression, value.shape))
        for call in self.tape.calls:
            call.arguments = {k: mapped(self.expression, v) for k, v in call.arguments.items()}
        guards = {each.expr: line for each, line in zip(self._log, self._log.lines, strict=True)}
        for checks in self._shapes.deferred_runtime_asserts.values():
            guards |= dict.fromkeys((each.expr for each in checks), "")
        return guards

    def expression(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLS):
            return number
        return (
            bool(number) if isinstance(number, torch.SymBool) else self._resolved(number.node.expr)
        )

    def _resolved(self, expression: sympy.Expr) -> Any:
        return plain(self._shapes.replace(expression).xreplace(self._sums))

    def _learn(self, guard: Any) -> None:
        """Sizes that are equal must have equal capacities. PyTorch leaves out `n == a + b`."""
        if not isinstance(guard, sympy.Eq):
            return
        difference = sympy.expand(self._resolved(guard.lhs) - self._resolved(guard.rhs))
        solutions = [
            (symbol, symbol - difference * difference.coeff(symbol))
            for symbol in sorted(difference.free_symbols, key=str)
            if abs(difference.coeff(symbol)) == 1
        ]
        for symbol, rest in solutions:
            if not rest.has(symbol) and capacity_of(rest) == rest:
                self._sums = {k: v.xreplace({symbol: rest}) for k, v in self._sums.items()}
                self._sums[symbol] = rest
                return

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The likes of `aten.size` are no operators of the dispatcher.
        if op.namespace in ("prim", "profiler") or not torch._C._dispatch_has_kernel(op.name()):
            return op(*args, **(kwargs or {}))
        try:
            return self._trace(op, args, kwargs or {})
        except Exception as error:
            self.refusal = self.refusal or error
            raise

    def _trace(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten._local_scalar_dense.default:
            return self._read(*args)
        if op is aten.lift_fresh.default:  # `torch.tensor([1, 2])`
            with _disable_current_modes():
                args = (args[0].to(self._device),)
            op = aten.clone.default
        is_factory = not any(isinstance(item, Tensor) for item in flat(args))
        if (
            is_factory
            and kwargs.get("device") == _CPU
            and torch.Tag.nondeterministic_seeded not in op.tags
        ):
            kwargs = kwargs | {"device": self._device}  # such as ids that are to index a GPU's rows
        if op is aten.record_stream.default:  # a replay has one stream
            return None
        if "c10d" in op.namespace or torch.Tag.inplace_view in op.tags:
            return self._rebind(op, args, kwargs)
        with self:
            if (result := rewritten(op, args, kwargs, self._once)) is not NotImplemented:
                return result
        if op is torch.ops.edgefuse.snapshot.default:  # all layers share one plan
            return self._once(
                (op, *labels(args[1:])), args[0], lambda: self._record(op, args, kwargs)
            )
        return self._record(op, args, kwargs)

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        written = [
            tensor
            for each in op._schema.arguments
            if (each.alias_info and each.alias_info.is_write)
            or (each.name in _RUNNING_STATISTICS and given.get("training"))
            for tensor in flat([given.get(each.name)])
            if tensor is not None
        ]
        arguments = {name: mapped(self._on_tape, item) for name, item in given.items()}
        position = len(self.tape.calls)
        call = Call(op, arguments, position, users_line(), list(map(self.value_of, written)))
        found = None
        if op._schema.returns:  # an optimizer's kernels return nothing, and some have no fake form
            found = op(**{name: mapped(self._fake, item) for name, item in given.items()})
        if isinstance(found, (int, torch.dtype, *SYMBOLS)) and hint(found) is not None:
            return found  # about shapes or types
        originals = {id(self._fake(tensor)): tensor for tensor in written}
        for result in flat([found]):
            if isinstance(result, Tensor) and id(result) not in originals:
                call.results.append(self._describe(result, call))
            elif isinstance(result, (Tensor, type(None))):
                call.results.append(None)
            else:
                raise _waits(call.line)
        self._check(call)
        call.as_traced = {name: mapped(_unresolved, item) for name, item in arguments.items()}
        for value in call.written:
            value.memory.writers.append(call)
        self.tape.calls.append(call)
        return originals.get(id(found), found)

    def _check(self, call: Call) -> None:
        values = (*call.written, *filter(None, call.results))
        if call.op.namespace != "edgefuse" and any(v.device != self._device for v in values):
            if any(each.device == self._device for each in call.inputs):
                raise _waits(call.line)
            raise CaptureError(f"{call.line} computes on another device than {self._device}")
        if call.is_random:
            # A draw stands in for the call's own, so that going back to an earlier state shows.
            with _disable_current_modes():
                is_rewound = not torch.equal(self._random.get_state(), self._random_state)
                torch.empty(1, device=self._device).uniform_()
                self._random_state = self._random.get_state()
            if is_rewound or call.arguments.get("generator") is not None:
                raise CaptureError(
                    f"{call.line} draws from a generator that the step sets, as checkpointing does"
                )

    def _rebind(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        """`x.unsqueeze_(0)` makes `x` stand for `x.unsqueeze(0)`."""
        name = op._schema.name.partition("::")[2]
        is_view = name in ("squeeze_", "unsqueeze_", "t_", "transpose_", "detach_")
        if not (is_view and isinstance(args[0], FakeTensor)):
            raise NoRuleError(op, users_line())
        view = self._record(getattr(getattr(aten, name[:-1]), op._overloadname), args, kwargs)
        vars(args[0])["_on_tape"] = self.value_of(view)
        return op(*args, **kwargs)

    def _read(self, tensor: Tensor) -> Any:
        if tensor.is_floating_point() or tensor.is_complex():
            raise _waits(users_line())
        number = self._once(Read, tensor, lambda: self._new_read(self.value_of(tensor)))
        return bool(number != 0) if tensor.dtype == torch.bool else number

    def _new_read(self, value: Value) -> Any:
        position = len(self.tape.calls)
        if (calls := self.tape.slice(value, position)) is None:
            raise _waits(users_line())
        tensors = self.tape.outside | self._examples
        with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
            for call in calls:
                run_as_traced(call, tensors, self.sizes)
            found = int(tensors[value])
        number = self.symbol(found, is_size=False)
        self.tape.reads.append(Read(value, position, symbol_of(number).name))
        return number

    def _once(self, purpose: Any, tensor: Tensor, compute: Any) -> Any:
        """`compute()`, or what it gave before for the same contents."""
        value = self.value_of(tensor)
        key = (purpose, value.place, *labels(value.shape), len(value.memory.writers))
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def _on_tape(self, item: Any) -> Any:
        return self.value_of(item) if isinstance(item, Tensor) else item

    def _fake(self, item: Any) -> Any:
        if not isinstance(item, Tensor) or "_on_tape" in vars(item):
            return item
        if id(item) not in self._outside:
            if type(item) not in (Tensor, torch.nn.Parameter) or item.layout != torch.strided:
                kind = type(item).__name__ if item.layout == torch.strided else "sparse matrix"
                raise CaptureError(f"{users_line()} uses a {kind}, which cannot be padded")
            with _disable_current_modes(), self._fakes:
                fake = torch.empty_strided(
                    item.shape, item.stride(), dtype=item.dtype, device=item.device
                )
            memory = self._memories.setdefault(storage_of(item), (Memory(is_callers=True), item))[0]
            self._memories[storage_of(fake)] = (memory, fake)
            self._outside[id(item)] = fake
            self.tape.outside[self._describe(fake)] = item
        return self._outside[id(item)]

    def _describe(self, fake: Tensor, maker: Call | None = None) -> Value:
        if fake.layout != torch.strided:
            raise CaptureError(f"{users_line()} makes a sparse matrix, which cannot be padded")
        shape, strides, storage = tuple(fake.shape), fake.stride(), storage_of(fake)
        if any(hint(size) is None for size in shape):
            raise _waits(users_line())
        memory = self._memories.setdefault(storage, (Memory(), fake.untyped_storage()))[0]
        steps = zip(labels(shape), labels(strides), strict=True)
        place = (storage, fake.dtype, *labels([fake.storage_offset()]))
        place += tuple(step for step in steps if step[0] != 1 and step[1] != 0)
        value = Value(
            shape, tuple(map(hint, strides)), fake.dtype, fake.device, memory, place, maker
        )
        self._values.append(value)
        vars(fake)["_on_tape"] = value
        return value


def _unresolved(item: Any) -> Any:
    return plain(item.node._expr) if isinstance(item, torch.SymInt | torch.SymFloat) else item


def _generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index]


def _waits(line: str) -> CaptureError:
    return CaptureError(f"{line} waits for a result of the step; return it as a tensor")


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """So that BatchNorm and recurrent layers are the same operations on every device."""
    before = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


def symbol_of(number: torch.SymInt) -> sympy.Symbol:
    """The one that it was made with, whatever the step has since shown it to equal."""
    return number.node._expr
