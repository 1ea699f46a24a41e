"""Replays a small torch function in NumPy, over views of the same weights.

Acting on a few observations is all dispatch, and a NumPy call costs a fraction of a torch call.
So the function runs once under a recorder, and what it did is written out as straight-line
NumPy. Anything that the table below lacks, such as a convolution, stays in torch.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlweave.framework.tree import Tree
from rlweave.policies.accel.native import Call, to_native

_BINARY = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "=="}
_BINARY |= {"ge": ">=", "gt": ">", "le": "<=", "lt": "<", "__and__": "&", "__or__": "|"}

# By torch's name for a call. Each entry takes the call's arguments, as source text.
_TABLE: dict[str, Callable[..., str]] = {
    **{name: (lambda a, b, sign=sign: f"{a} {sign} {b}") for name, sign in _BINARY.items()},
    "clone": lambda x: f"{x}.copy()",
    "neg": lambda x: f"-{x}",
    "exp": lambda x: f"np.exp({x})",
    "tanh": lambda x: f"np.tanh({x})",
    "sigmoid": lambda x: f"0.5 * np.tanh(0.5 * {x}) + 0.5",
    "relu": lambda x, inplace: f"np.maximum({x}, zero)",
    "relu_": lambda x: f"np.maximum({x}, zero)",
    "silu": lambda x, inplace: f"{x} / (1 + np.exp(-{x}))",
    "elu": lambda x, alpha, inplace: f"np.where({x} > 0, {x}, {alpha} * np.expm1({x}))",
    "clamp": lambda x, low, high: f"np.minimum(np.maximum({x}, {low}), {high})",
    "where": lambda test, a, b: f"np.where({test}, {a}, {b})",
    "linear": lambda x, w, b: f"{x}.dot({w}.T)" + ("" if b == "None" else f" + {b}"),
    "float": lambda x: f"{x}.astype(np.float32)",
    "sum": lambda x, axis: f"np.add.reduce({x}, {axis})",
    "mean": lambda x, axis, keepdim: f"{x}.mean({axis}, keepdims={keepdim})",
    "argmax": lambda x, axis, keepdim="False": f"{x}.argmax({axis}, keepdims={keepdim})",
    "log_softmax": lambda x, axis: f"{x} - np.logaddexp.reduce({x}, {axis}, keepdims=True)",
    "gather": lambda x, axis, index: f"gather({x}, {axis}, {index})",
    "index_select": lambda x, axis, index: f"{x}.take({index}, {axis})",
    "cat": lambda parts, axis: f"np.concatenate({parts}, {axis})",
    "__getitem__": lambda x, index: f"{x}[{index}]",
}
_RESHAPES = frozenset({"reshape", "flatten", "squeeze", "unsqueeze"})
_SHAPE_QUERIES = frozenset({"__get__", "dim", "size", "numel", "__len__"})


class _NotInTable(Exception):
    pass


def _gather(x: np.ndarray, axis: int, index: np.ndarray) -> np.ndarray:
    if axis != x.ndim - 1 or index.shape != (*x.shape[:-1], 1):
        return np.take_along_axis(x, index, axis)
    return x.take(np.arange(0, x.size, x.shape[-1]).reshape(index.shape) + index)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.names: dict[int, tuple[str, Tensor]] = {}  # holding the tensor keeps its id unique
        self.weights: list[Tensor] = []
        self.calls: list[Call] = []
        self.scope: dict[str, Any] = {"np": np, "gather": _gather, "inf": np.inf}
        self.scope["zero"] = np.zeros((), np.float32)  # a Python 0 is converted at every call

    def bind(self, value: Tree, source: str) -> None:
        if isinstance(value, dict):
            for key, inner in value.items():
                self.bind(inner, f"{source}[{key!r}]")
        elif value is not None:
            name = f"v{len(self.lines)}"
            self.lines.append(f"{name} = {source}")
            self.names[id(value)] = name, value

    def source(self, value: Any) -> str:
        if isinstance(value, Tensor):
            if id(value) not in self.names:  # a parameter or buffer
                name = f"w{len(self.weights)}"
                self.weights.append(value)
                self.scope[name], self.names[id(value)] = value.numpy(force=True), (name, value)
            return self.names[id(value)][0]
        if isinstance(value, dict):
            return f"{{{', '.join(f'{k!r}: {self.source(v)}' for k, v in value.items())}}}"
        if isinstance(value, list | tuple):
            return f"({''.join(f'{self.source(item)}, ' for item in value)})"
        return repr(value)

    def _operands(self, name: str, args: Sequence[Any], result: Any) -> list[str]:
        """NumPy is quickest on arrays of one rank, so numbers and vectors become such, once."""
        sources = [self.source(arg) for arg in args]
        first = 2 if name == "linear" else 0 if name in _BINARY or name == "clamp" else len(args)
        for k in range(first, len(args)):
            constant = self.scope.get(sources[k])
            if isinstance(args[k], float) and result.dtype == torch.float32:
                constant = np.array(args[k], np.float32)
            elif isinstance(constant, np.ndarray) and 0 < constant.ndim < result.ndim:
                constant = constant[(None,) * (result.ndim - constant.ndim)]  # still a view
            if isinstance(constant, np.ndarray):
                sources[k] = f"c{len(self.scope)}"
                self.scope[sources[k]] = constant
        return sources

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        is_tensor = isinstance(result, Tensor)
        if (name in _SHAPE_QUERIES and not is_tensor) or (name == "float" and result is args[0]):
            return result
        if is_tensor and name in _RESHAPES:
            line = f"{self.source(args[0])}.reshape({tuple(result.shape)})"
        else:
            try:
                keywords = {key: self.source(value) for key, value in (kwargs or {}).items()}
                line = _TABLE[name](*self._operands(name, args, result), **keywords)
            except (KeyError, TypeError):
                raise _NotInTable from None
            # Where integers meet floats, NumPy would widen to float64.
            operands = [arg for arg in args if isinstance(arg, Tensor)]
            mixed = name in _BINARY and any(arg.dtype != result.dtype for arg in operands)
            if mixed and result.dtype == torch.float32:
                line = f"({line}).astype(np.float32)"
        self.bind(result, line)
        self.calls.append(Call(func, args, kwargs or {}, result))
        return result


class Lowered:
    """A recorded function, in NumPy or C, for inputs of one shape."""

    def __init__(
        self, recorder: _Recorder, inputs: Sequence[Tree], output: Any, in_c: bool
    ) -> None:
        native = to_native(recorder.calls, inputs, output) if in_c else None
        self.is_native = native is not None
        self.run = native or _in_numpy(recorder, output)
        self._weights = recorder.weights
        self._addresses = [*map(Tensor.data_ptr, self._weights)]

    def is_current(self) -> bool:
        """False once a weight has been given new memory, as by `weight.data = …`."""
        return [*map(Tensor.data_ptr, self._weights)] == self._addresses


def _in_numpy(recorder: _Recorder, output: Any) -> Callable[..., Any]:
    lines = ["def run(*inputs):", *recorder.lines, f"return {recorder.source(output)}"]
    exec("\n    ".join(lines), scope := recorder.scope)
    # As in torch, a NaN is a value; the environment manager is what reports it. NumPy keeps its
    # error settings in a context variable, and `np.errstate` is slow to enter.
    quiet = contextvars.Context()
    quiet.run(np.seterr, all="ignore")
    return lambda *inputs: quiet.copy().run(scope["run"], *inputs)


def lower(
    function: Callable[..., Any], inputs: Sequence[Tree], *, in_c: bool = False
) -> Lowered | None:
    """Record `function(*inputs)`. `None` if it uses a call that has no NumPy form here."""
    recorder = _Recorder()
    for place, value in enumerate(inputs):
        recorder.bind(value, f"inputs[{place}]")
    try:
        with torch.no_grad(), recorder:
            output = function(*inputs)
    except _NotInTable:
        return None
    return Lowered(recorder, inputs, output, in_c)


def is_stock(module: nn.Module) -> bool:
    """Whether a recording stays true. Users' classes and hooks may read Python state."""
    return type(module).__module__.startswith(("torch.nn.", "rlweave.")) and not (
        module._forward_hooks or module._forward_pre_hooks
    )


def stock_parts(*networks: Any) -> tuple[Any, ...] | None:
    """Their modules and tensors, to tell when one is replaced. `None` unless all are stock."""
    modules = [module for network in networks for module in network.modules()]
    tensors = [id(x) for m in modules for x in (*m._parameters.values(), *m._buffers.values())]
    return (*modules, *tensors) if all(map(is_stock, modules)) else None
