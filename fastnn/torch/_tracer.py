"""Records the PyTorch calls of a Python function as a fastnn graph.

The function runs on `Symbol`s, which are tensors without data. Each call on a symbol goes to its
lowering rule, which adds nodes to the graph or raises `UnsupportedOperation`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves, tree_map

from fastnn._graph import Graph, ParameterSpec
from fastnn._graph.values import ElementType
from fastnn._types import Shape
from fastnn.torch._runtime import FLOAT_DTYPES

Rule: TypeAlias = "Callable[..., Operand | tuple[Operand | None, ...]]"

# By PyTorch function. A rule takes the tracer, and then the function's arguments.
RULES: dict[object, Rule] = {}

_METADATA_QUERIES = frozenset(
    {"__len__", "dim", "dtype", "is_cuda", "is_floating_point", "is_nested", "is_sparse"}
    | {"layout", "ndim", "ndimension", "numel", "shape", "size"}
)


class UnsupportedOperation(ValueError):
    """The graph cannot express a PyTorch operation, or these arguments of it."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedOperation(reason)


@dataclass(eq=False)
class Storage:
    """The memory that PyTorch would share between a tensor and its views."""

    is_external: bool = False
    version: int = 0  # counts the in-place operations


class BatchPosition(NamedTuple):
    """Where a tensor has the batch. The graph's value always has it first.

    A transposition changes `axis`. A reshape such as (batch, heads, n) to (batch * heads, n) merges
    the batch with the value's next axis, whose length is `factor`. Only one of the two applies.
    """

    axis: int = 0
    factor: int = 1

    def get_value_shape(self, shape: Shape) -> Shape:
        """Converts the tensor's shape to the value's, with the batch axis."""
        if self.factor > 1:
            return shape[0] // self.factor, self.factor, *shape[1:]
        return (shape[self.axis], *shape[: self.axis], *shape[self.axis + 1 :]) if shape else ()

    def get_tensor_shape(self, shape: Shape) -> Shape:
        """The inverse of `get_value_shape`."""
        if self.factor > 1:
            return shape[0] * shape[1], *shape[2:]
        return *shape[1 : self.axis + 1], *shape[:1], *shape[self.axis + 1 :]


BATCH_FIRST = BatchPosition()


@dataclass(eq=False)
class Operand:
    """A tensor, as the rules see it.

    `name` is its value in the graph. An external tensor has a `source` index instead, and enters
    the graph when a rule reads it, because only its use tells whether it has batch axes.
    """

    shape: Shape
    dtype: torch.dtype
    name: str | None = None
    source: int | None = None
    storage: Storage = field(default_factory=Storage)
    version: int = 0
    is_transposed: bool = False  # it is `.T` of its source
    requires_grad: bool = False
    position: BatchPosition = BATCH_FIRST

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Tracer:
    """Builds one graph. Sources are numbered: first the arguments, then the constants.

    The batch is the first axis of each batched tensor. With `merges_axes` it is all axes but the
    last, so that the graph does not depend on a sequence length, for example.
    """

    def __init__(self, merges_axes: bool = False, is_for_inference: bool = False) -> None:
        self.graph = Graph()
        self.merges_axes, self.is_for_inference = merges_axes, is_for_inference
        self.dtype: torch.dtype | None = None
        self.batch_shape: Shape | None = None
        self.source_names: dict[int, str] = {}  # of the sources that the graph reads
        self.source_count = 0
        self.constants: dict[int, Tensor] = {}
        self.running_statistics: set[int] = set()  # the sources that the kernels update in place
        self.gradient_names: set[str | None] = set()  # of the values that require a gradient
        self.modifies_source = False
        self._constant_operands: dict[int, Operand] = {}  # by the tensor's id

    @property
    def batch_rank(self) -> int:
        return 1 if self.batch_shape is None else len(self.batch_shape)

    def create_symbol(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        requires_grad: bool = False,
        position: BatchPosition = BATCH_FIRST,
    ) -> Symbol:
        """Stands for the traced function's next argument."""
        operand = self._add_source(shape, dtype)
        return self.wrap(replace(operand, requires_grad=requires_grad, position=position))

    def _add_constant(self, tensor: Tensor) -> Operand:
        if id(tensor) not in self._constant_operands:
            require(tensor.is_cpu and tensor.layout is torch.strided, "not a dense CPU tensor")
            self.constants[self.source_count] = tensor
            self._constant_operands[id(tensor)] = self._add_source(tensor.shape, tensor.dtype)
        return self._constant_operands[id(tensor)]

    def set_output(self, *results: object) -> None:
        for result in results:
            if not isinstance(result, Symbol):
                raise UnsupportedOperation(
                    f"the result must be a tensor that depends on the input, got {type(result)}"
                )
            self.graph.outputs.append(self.read(result.operand))

    def is_batched(self, operand: Operand) -> bool:
        """For an external tensor that was not yet read: can it be the batch?"""
        name = operand.name if operand.source is None else self.source_names.get(operand.source)
        if name is not None:
            return self.graph.values[name].batched
        return operand.ndim > 0 and operand.source not in self.constants

    def read(
        self, operand: Operand, batched: bool | None = None, element_type: ElementType = "float"
    ) -> str:
        """Returns the operand's value name. `batched` None accepts either kind."""
        name = self.read_in_any_position(operand, batched, element_type)
        require(
            operand.position == BATCH_FIRST, "a reshape or transposition has moved the batch axis"
        )
        return name

    def read_in_any_position(
        self, operand: Operand, batched: bool | None = None, element_type: ElementType = "float"
    ) -> str:
        """For a rule that takes `operand.position` into account."""
        require(isinstance(operand, Operand), f"expected a tensor, got {type(operand).__name__}")
        require(operand.version == operand.storage.version, "a view was modified in place")
        require(not operand.is_transposed, "a transposed matrix outside a matrix product")
        if element_type == "index":
            require(operand.dtype is torch.int64, f"indices of {operand.dtype}")
        else:
            require(operand.dtype in FLOAT_DTYPES, f"dtype {operand.dtype}")
            self.dtype = self.dtype or operand.dtype
            require(operand.dtype is self.dtype, f"{operand.dtype} mixed with {self.dtype}")
        name = operand.name or self._import_source(operand, batched, element_type)
        require(batched in (None, self.graph.values[name].batched), "mixes batch and other axes")
        return name

    def read_optional(self, parameter: Operand | None) -> str | None:
        return None if parameter is None else self.read(parameter, batched=False)

    def read_vectors(self, operand: Operand) -> str:
        """For an operator along the last axis. A single vector is a batch of one."""
        if operand.position != BATCH_FIRST:
            require(operand.position.axis < operand.ndim - 1, "works along the batch axis")
            return self.read_in_any_position(operand)
        if self.merges_axes and self.batch_shape is None and self.is_batched(operand):
            self.batch_shape = operand.shape[:-1]
        return self.read(operand)

    def choose_batch_shape(self, shape: Shape) -> Shape:
        """The first call decides, from the shape of a batched tensor."""
        if self.batch_shape is None:
            self.batch_shape = shape[: max(1, len(shape) - 1) if self.merges_axes else 1]
        return self.batch_shape

    def get_axis(self, operand: Operand, dim: int) -> int:
        """Converts `dim` to the value's axis, which omits the batch. Read `operand` first."""
        require(type(dim) is int and -operand.ndim <= dim < operand.ndim, f"dim {dim!r}")
        dim, (batch_axis, factor) = dim % operand.ndim, operand.position
        batch_rank = self.batch_rank if self.is_batched(operand) else 0
        if dim < batch_axis:
            return dim
        require(dim >= batch_axis + batch_rank, "works along the batch axis")
        return dim - batch_rank + (factor > 1)

    def add_node(
        self,
        operator: str,
        *inputs: str | None,
        position: BatchPosition = BATCH_FIRST,
        **attributes: Any,
    ) -> Operand:
        try:
            name = self.graph.add_node(operator, *inputs, output=None, **attributes)
        except ValueError as error:
            raise UnsupportedOperation(str(error)) from None
        if not self.gradient_names.isdisjoint(inputs):
            self.gradient_names.add(name)
        return self.create_operand(name, position)

    def add_elementwise(self, operator: str, input: Operand, **attributes: Any) -> Operand:
        name = self.read_in_any_position(input)
        return self.add_node(operator, name, position=input.position, **attributes)

    def create_operand(self, name: str, position: BatchPosition = BATCH_FIRST) -> Operand:
        value = self.graph.values[name]
        batch_shape = self.batch_shape if value.batched and self.batch_shape else ()
        dtype = torch.int64 if value.element_type == "index" or not self.dtype else self.dtype
        shape = position.get_tensor_shape((*batch_shape, *value.shape))
        requires_grad = name in self.gradient_names
        return Operand(shape, dtype, name, requires_grad=requires_grad, position=position)

    def create_view(
        self, base: Operand, name: str, position: BatchPosition = BATCH_FIRST
    ) -> Operand:
        """The value `name`, as a tensor that shares the memory of `base`."""
        view = self.create_operand(name, position)
        return replace(view, storage=base.storage, version=base.version)

    def call(self, function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        """Lowers one PyTorch call, and returns its symbols."""
        name = get_function_name(function)
        try:
            require(function in RULES, "no such kernel")
            operands, options = tree_map(self._unwrap, (tuple(args), dict(kwargs)))
            is_in_place = options.pop("inplace", False) or (name[-1] == "_" and name[0] != "_")
            try:
                result = RULES[function](self, *operands, **options)
            except TypeError:  # the rule's signature has only the supported arguments
                raise UnsupportedOperation("unsupported arguments") from None
            if isinstance(result, tuple):
                return tuple(item and self.wrap(item) for item in result)
            if not is_in_place:
                return self.wrap(result)
            self._overwrite(args[0], result)
            return args[0]
        except UnsupportedOperation as error:
            raise UnsupportedOperation(f"{name}: {error}") from None

    def _overwrite(self, target: object, result: Operand) -> None:
        if not isinstance(target, Symbol) or target.operand.shape != result.shape:
            raise UnsupportedOperation("modifies a constant or a shape in place")
        storage = target.operand.storage
        require(not (result.is_transposed or target.operand.is_transposed), "transposes in place")
        if result.storage is not storage:  # else it is a no-op, such as dropout in evaluation
            storage.version += 1
            self.modifies_source |= storage.is_external
            target.operand = replace(result, storage=storage, version=storage.version)

    def _add_source(self, shape: Sequence[int], dtype: torch.dtype) -> Operand:
        self.source_count += 1
        return Operand(tuple(shape), dtype, None, self.source_count - 1, Storage(is_external=True))

    def _import_source(
        self, operand: Operand, batched: bool | None, element_type: ElementType
    ) -> str:
        assert operand.source is not None
        if operand.source not in self.source_names:
            name, shape = (
                f"source_{operand.source}",
                operand.position.get_value_shape(operand.shape),
            )
            require(0 not in shape, "an empty tensor")
            if batched is not False and self.is_batched(operand):
                batch_shape = self.choose_batch_shape(shape)
                require(shape[: len(batch_shape)] == batch_shape, "batches of different sizes")
                self.graph.add_input(name, shape[len(batch_shape) :], element_type)
            else:
                self.graph.add_parameter(name, ParameterSpec(shape, element_type=element_type))
            self.source_names[operand.source] = name
            if operand.requires_grad:
                self.gradient_names.add(name)
        return self.source_names[operand.source]

    def _unwrap(self, argument: object) -> object:
        if isinstance(argument, Symbol):
            return argument.operand
        return self._add_constant(argument) if isinstance(argument, Tensor) else argument

    def wrap(self, operand: Operand) -> Symbol:
        symbol = torch.empty(operand.shape, dtype=operand.dtype, device="meta").as_subclass(Symbol)
        symbol.tracer, symbol.operand = self, operand
        return symbol


class Symbol(Tensor):
    """A tensor with a shape and a dtype, whose operations go to its tracer."""

    tracer: Tracer
    operand: Operand

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        function = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
        name = get_function_name(function)
        if name in _METADATA_QUERIES:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "device":
            return torch.device("cpu")
        arguments = tree_leaves((tuple(args), dict(kwargs)))
        tracer = next(argument.tracer for argument in arguments if isinstance(argument, Symbol))
        return tracer.call(function, args, kwargs)


def get_function_name(function: object) -> str:
    return function if isinstance(function, str) else getattr(function, "__name__", repr(function))
