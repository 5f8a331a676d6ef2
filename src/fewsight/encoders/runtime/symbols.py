"""Arithmetic that is written as in NumPy, and recorded as the nodes of an ONNX graph."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import GraphProto, NodeProto, helper, numpy_helper

_BOOL = np.dtype(bool)


class Recording:
    """The nodes so far, in an order in which they can be run."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[NodeProto] = []
        self._names = (f"{prefix}/{number}" for number in itertools.count())

    def add(self, operator: str, inputs: list["Symbol"], dtype: DTypeLike, **attributes: Any) -> "Symbol":
        """Record a node whose one output has this type."""
        name = next(self._names)
        self.nodes.append(helper.make_node(operator, [each.name for each in inputs], [name], **attributes))
        return Symbol(self, name, np.dtype(dtype))

    def split(self, tensor: "Symbol", parts: int) -> list["Symbol"]:
        """Record the cutting of a tensor's last axis into equal parts."""
        names = [next(self._names) for _ in range(parts)]
        self.nodes.append(helper.make_node("Split", [tensor.name], names, axis=-1, num_outputs=parts))
        return [Symbol(self, name, tensor.dtype) for name in names]

    def constant(self, values: Any, dtype: DTypeLike) -> "Symbol":
        """Record a number or an array."""
        return self.add("Constant", [], dtype, value=numpy_helper.from_array(np.asarray(values, dtype)))

    def either(
        self, condition: "Symbol", then: Callable[[], "Symbol"], otherwise: Callable[[], "Symbol"]
    ) -> "Symbol":
        """Record two ways to a float32 result, of which only one is run."""
        branches = {"then_branch": self._branch(then), "else_branch": self._branch(otherwise)}
        return self.add("If", [condition], np.float32, **branches)

    def for_each(self, batch: "Symbol", compute: Callable[["Symbol"], "Symbol"]) -> "Symbol":
        """Record a float32 result that is computed for each row of ``batch`` apart, as a batch of one."""
        row = Symbol(self, next(self._names), batch.dtype)
        body = self._branch(lambda: compute(row.indexed("Unsqueeze", [0])).indexed("Squeeze", [0]), row)
        return self.add("Scan", [batch], np.float32, body=body, num_scan_inputs=1)

    def _branch(self, compute: Callable[[], "Symbol"], *inputs: "Symbol") -> GraphProto:
        outer = self.nodes
        self.nodes = []
        result = compute()
        branch = helper.make_graph(
            self.nodes, result.name, [each.declared(None) for each in inputs], [result.declared(None)]
        )
        self.nodes = outer
        return branch


def _operator(name: str, result: np.dtype | None = None) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda first, second: first.apply(name, second, dtype=result)


@dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor in the graph. A number or an array that it meets takes its type."""

    recording: Recording
    name: str
    dtype: np.dtype

    __add__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __matmul__ = _operator("MatMul")
    __lt__ = _operator("Less", _BOOL)
    __gt__ = _operator("Greater", _BOOL)
    __and__ = _operator("And")
    __or__ = _operator("Or")

    def __invert__(self) -> "Symbol":
        return self.apply("Not")

    def apply(
        self, operator: str, *others: Any, dtype: DTypeLike | None = None, **attributes: Any
    ) -> "Symbol":
        """Return the result of an ONNX operator on this tensor and ``others``."""
        inputs = [self, *map(self.like, others)]
        return self.recording.add(operator, inputs, dtype or self.dtype, **attributes)

    def like(self, values: Any) -> "Symbol":
        """Return a number or an array as a tensor of this type. A tensor stays as it is."""
        return values if isinstance(values, Symbol) else self.recording.constant(values, self.dtype)

    def indexed(self, operator: str, indices: Any, **attributes: Any) -> "Symbol":
        """Return the result of an operator whose second input holds axes or indices."""
        return self.apply(operator, self.recording.constant(indices, np.int64), **attributes)

    def cast(self, dtype: DTypeLike) -> "Symbol":
        """Return this tensor in another type."""
        return self.apply("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def replaced(self, where: "Symbol", values: Any) -> "Symbol":
        """Return this tensor with ``values`` wherever ``where`` is true."""
        return self.recording.add("Where", [where, self.like(values), self], self.dtype)

    def reshaped(self, *shape: int) -> "Symbol":
        """Return this tensor in another shape, in which 0 keeps an axis and -1 takes what is left."""
        return self.indexed("Reshape", shape)

    def length(self, axis: int) -> "Symbol":
        """Return the length of an axis, as a float64 scalar."""
        return self.apply("Shape", dtype=np.int64).indexed("Gather", axis).cast(np.float64)

    def declared(self, shape: list[Any] | None) -> Any:
        """Return the description of this tensor as an input or output of a graph."""
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)
