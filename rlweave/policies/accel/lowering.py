"""Replays a small torch function in NumPy, over views of the same weights.

Acting on a few observations is all dispatch, and a NumPy call costs a fraction of a torch call.
So the function runs once under a recorder, and what it did is written out as straight-line
NumPy. Anything that the table below lacks, such as a convolution, stays in torch. The recording is
used for as long as the Python state that the function could read stays the same.
"""

import contextvars
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlweave.framework.batch import as_arrays
from rlweave.framework.tree import Tree, flatten
from rlweave.policies.accel.primitives import COMPOSITES, SIGNATURES
from rlweave.policies.accel.reads import watch_reads
from rlweave.policies.watch import Watch

_BINARY = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "=="}
_BINARY |= {"ge": ">=", "gt": ">", "le": "<=", "lt": "<", "__and__": "&", "__or__": "|"}
_UNARY = ("exp", "tanh", "sqrt", "sin", "cos", "abs", "log", "log1p", "expm1")

# By torch's name for a call. Each entry takes the call's arguments, as source text.
_TABLE: dict[str, Callable[..., str]] = {
    **{name: (lambda a, b, sign=sign: f"{a} {sign} {b}") for name, sign in _BINARY.items()},
    **{name: (lambda x, name=name: f"np.{name}({x})") for name in _UNARY},
    "clone": lambda x: f"{x}.copy()",
    "neg": lambda x: f"-{x}",
    "erf": lambda x: f"torch.from_numpy({x}).erf().numpy()",
    "sigmoid": lambda x: f"0.5 * np.tanh(0.5 * {x}) + 0.5",
    "relu": lambda x, inplace: f"np.maximum({x}, zero)",
    "clamp": lambda x, low, high: f"np.minimum(np.maximum({x}, {low}), {high})",
    "where": lambda test, a, b: f"np.where({test}, {a}, {b})",
    "linear": lambda x, w, b: f"{x}.dot({w}.T)" + ("" if b == "None" else f" + {b}"),
    "float": lambda x: f"{x}.astype(np.float32)",
    "sum": lambda x, axis, keep: f"np.add.reduce({x}, {axis}, keepdims={keep})",
    "mean": lambda x, axis, keep: f"{x}.mean({axis}, keepdims={keep})",
    "argmax": lambda x, axis, keep: f"{x}.argmax({axis}, keepdims={keep})",
    "log_softmax": lambda x, axis: f"{x} - np.logaddexp.reduce({x}, {axis}, keepdims=True)",
    "gather": lambda x, axis, index: f"gather({x}, {axis}, {index})",
    "index_select": lambda x, axis, index: f"{x}.take({index}, {axis})",
    "cat": lambda parts, axis: f"np.concatenate({parts}, {axis})",
    "reshape": lambda x, shape: f"{x}.reshape({shape})",
    "__getitem__": lambda x, index: f"{x}[{index}]",
}
_RESHAPES = frozenset({"reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze"})
_SHAPE_QUERIES = frozenset({"__get__", "dim", "size", "numel", "__len__"})


def _gather(x: np.ndarray, axis: int, index: np.ndarray) -> np.ndarray:
    if axis != x.ndim - 1 or index.shape != (*x.shape[:-1], 1):
        return np.take_along_axis(x, index, axis)
    return x.take(np.arange(0, x.size, x.shape[-1]).reshape(index.shape) + index)


def _is_plain_index(index: Any) -> bool:
    """Not a mask, which makes shapes depend on data, nor a list, which would read as a tuple."""
    parts = index if isinstance(index, tuple) else [index]
    return all(
        x.dtype == torch.int64 if isinstance(x, Tensor) else not isinstance(x, list | tuple | bool)
        for x in parts
    )


class _Recorder(TorchFunctionMode):
    def __init__(self, watched: set[int]) -> None:
        super().__init__()
        self._watched = watched
        self.lines: list[str] = []
        self.names: dict[int, tuple[str, Tensor]] = {}  # holding the tensor keeps its id unique
        self.is_whole = True  # until a call has no form here
        self._computed: set[int] = set()  # the ids of results, as opposed to inputs and weights
        self.scope: dict[str, Any] = {"np": np, "torch": torch, "gather": _gather, "inf": np.inf}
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
            if id(value) not in self.names:
                if id(value) not in self._watched:  # no weight, but made by a call that was unseen
                    raise LookupError
                name = f"w{len(self.scope)}"
                self.scope[name], self.names[id(value)] = value.numpy(force=True), (name, value)
            return self.names[id(value)][0]
        if isinstance(value, dict):
            return f"{{{', '.join(f'{k!r}: {self.source(v)}' for k, v in value.items())}}}"
        if isinstance(value, list | tuple):
            return f"({''.join(f'{self.source(item)}, ' for item in value)})"
        return repr(value.item() if isinstance(value, np.generic) else value)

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
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result, is_in_place = NotImplemented, kwargs.get("inplace") or name == "relu_"
        was_computed = is_in_place and id(args[0]) in self._computed
        if self.is_whole and name in COMPOSITES:
            with self, suppress(TypeError):
                result = COMPOSITES[name](*args, **kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
            if name == "where" and func is not torch.where and len(args) == 3:
                args = args[1], args[0], args[2]  # the method's test comes second
            self.is_whole = self.is_whole and self._add(
                name.replace("relu_", "relu"), args, kwargs, result
            )
        elif is_in_place and result is not args[0]:
            self.is_whole &= self._add("clone", [result], {}, args[0].copy_(result))
            result = args[0]
        if is_in_place:
            self.is_whole &= was_computed and self._is_alone(args[0])
        return result

    def _is_alone(self, x: Tensor) -> bool:
        """Whether no other tensor here shares its memory, which a recording would not change."""
        memory, others = x.untyped_storage().data_ptr(), (t for _, t in self.names.values())
        return all(t is x or t.untyped_storage().data_ptr() != memory for t in others)

    def _add(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
        """False if the call has no form here."""
        if not isinstance(result, Tensor):
            return name in _SHAPE_QUERIES
        if name == "float" and result is args[0]:
            return True
        if name in _RESHAPES and result.dtype == args[0].dtype:
            name, args, kwargs = "reshape", (args[0], tuple(result.shape)), {}
        if name == "__getitem__" and not _is_plain_index(args[1]):
            return False
        names, defaults = SIGNATURES.get(name, ((), {}))
        given = defaults | {key: x for key, x in kwargs.items() if x is not None}
        try:
            args = (*args, *(given.pop(key) for key in names[len(args) :]))
            if kwargs.keys() - set(names) or (name == "clamp" and any(x is None for x in args)):
                return False
            line = _TABLE[name](*self._operands(name, args, result))
        except (LookupError, TypeError):
            return False
        # Where integers meet floats, NumPy would widen to float64.
        is_mixed = any(isinstance(arg, Tensor) and arg.dtype != result.dtype for arg in args)
        if is_mixed and result.dtype == torch.float32 and name in (*_BINARY, *_UNARY):
            line = f"({line}).astype(np.float32)"
        self.bind(result, line)
        self._computed.add(id(result))
        return True


class Recording(NamedTuple):
    """A function of arrays, for inputs of one shape. It is true while its `watch` holds."""

    run: Callable[..., Any]
    watch: Watch


def _in_numpy(recorder: _Recorder, output: Any) -> Callable[..., Any]:
    lines = ["def run(*inputs):", *recorder.lines, f"return {recorder.source(output)}"]
    exec("\n    ".join(lines), scope := recorder.scope)
    # As in torch, a NaN is a value; the environment manager is what reports it. NumPy keeps its
    # error settings in a context variable, and `np.errstate` is slow to enter.
    quiet = contextvars.Context()
    quiet.run(np.seterr, all="ignore")
    return lambda *inputs: quiet.copy().run(scope["run"], *inputs)


def record(function: Callable[..., Any], inputs: Sequence[Tree]) -> tuple[Any, Recording | None]:
    """Call `function(*inputs)` once. There is no recording if it could not stand for every call."""
    if (watch := watch_reads(function)) is None:
        return function(*inputs), None
    recorder = _Recorder(watch.tensors)
    for place, value in enumerate(inputs):
        recorder.bind(value, f"inputs[{place}]")
    with torch.no_grad(), recorder:
        output = function(*inputs)
    results = _leaves(output)
    are_known = all(id(x) in recorder.names or id(x) in watch.tensors for x in results)
    # A watch that has failed already shows that the function changes Python state itself.
    if not (recorder.is_whole and are_known and watch.holds()):
        return output, None
    recording = Recording(_in_numpy(recorder, output), watch)
    return output, recording if _agrees(recording, inputs, results) else None


def _leaves(trees: Sequence[Tree]) -> list[Any]:
    return [x for x in flatten(dict(enumerate(trees))).values() if x is not None]


def _agrees(recording: Recording, inputs: Sequence[Tree], results: list[Tensor]) -> bool:
    """A last defence, against a call whose meaning in NumPy is not torch's."""
    try:
        got = _leaves(recording.run(*(x if x is None else as_arrays(x) for x in inputs)))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return False
    pairs = zip(got, map(as_arrays, results), strict=True)
    return all(
        type(x) is np.ndarray
        and (x.shape, x.dtype) == (y.shape, y.dtype)
        and np.allclose(x, y, rtol=1e-3, atol=1e-3, equal_nan=True)
        for x, y in pairs
    )
