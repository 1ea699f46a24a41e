"""Turns a recording of a small acting function into one C function, for compiled policies.

A call to a torch-compiled graph costs more than a whole small network does, and each NumPy call
about as much as a layer. Shapes are fixed, so every recorded call is one plain loop.
"""

import ctypes
import math
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlweave.framework.tree import Tree, flatten, leaf_at, map_leaves

_MOST_PRODUCTS = 200_000  # past this, NumPy's matrix routines win
_TYPES = {torch.float32: "float", torch.int64: "long long", torch.bool: "bool"}
_TYPES |= {torch.int32: "int", torch.int8: "signed char", torch.uint8: "unsigned char"}

# Comparisons are written so that a NaN passes through, as it does in torch.
_ELEMENTWISE = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"},
    **{"eq": "{0} == {1}", "neg": "-{0}", "float": "{0}", "clone": "{0}", "exp": "expf({0})"},
    **{"ge": "{0} >= {1}", "gt": "{0} > {1}", "le": "{0} <= {1}", "lt": "{0} < {1}"},
    **{"__and__": "{0} & {1}", "__or__": "{0} | {1}"},
    "tanh": "1 - 2 / (expf(2 * {0}) + 1)",
    "sigmoid": "1 / (1 + expf(-{0}))",
    "relu": "{0} < 0 ? 0 : {0}",
    "clamp": "{0} < {1} ? {1} : {0} > {2} ? {2} : {0}",
    "where": "{0} ? {1} : {2}",
}
# Over the last axes: `x` is one row of `n` numbers, `i` its place, and `y` the whole result.
_BY_ROW = {
    "sum": "float s = 0; FOR(j, n) s += x[j]; y[i] = s;",
    "mean": "float s = 0; FOR(j, n) s += x[j]; y[i] = s / n;",
    "argmax": "long m = 0; FOR(j, n) if (x[j] > x[m]) m = j; y[i] = m;",
    "log_softmax": "float m = x[0], s = 0; FOR(j, n) m = x[j] > m ? x[j] : m; "
    "FOR(j, n) s += expf(x[j] - m); s = logf(s); FOR(j, n) y[i * n + j] = x[j] - m - s;",
    "gather": "y[i] = x[{2}[i]];",
}
_MOVES = frozenset(
    {"reshape", "flatten", "squeeze", "unsqueeze", "__getitem__", "index_select", "cat"}
)
_HEADER = "#include <math.h>\n#define FOR(i, n) for (long i = 0; i < (n); i++)\n"


class Call(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Tensor


def compiler() -> str:
    """The C++ compiler that torch uses too."""
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


class _Writer:
    """Gives each tensor an array for the C code to point at, and each call a loop."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.arrays: dict[int, np.ndarray] = {}
        self._varying: set[int] = set()  # the ids of inputs and results
        self.lines: list[str] = []
        self.products = 0
        self._held: list[Tensor] = []  # so that their ids stay unique
        for tensor in inputs:
            self.name(tensor, is_constant=False)

    def name(self, tensor: Tensor, is_constant: bool = True) -> str:
        if id(tensor) not in self.arrays:
            if tensor.dtype not in _TYPES or (is_constant and not tensor.is_contiguous()):
                raise NotImplementedError
            array, place = tensor.numpy(force=True), len(self.arrays)
            self.arrays[id(tensor)] = array if is_constant else np.array(array, order="C")
            self._held.append(tensor)
            self._varying |= set() if is_constant else {id(tensor)}
            kind = _TYPES[tensor.dtype]
            self.lines.append(f"{kind} *__restrict t{place} = ({kind} *) p[{place}];")
        return f"t{list(self.arrays).index(id(tensor))}"

    def _element(self, value: Any, shape: Sequence[int]) -> str:
        """`value`, broadcast to `shape`, at the flat place `i`."""
        if not isinstance(value, Tensor):
            return f"((float) {value!r})".replace("inf", "INFINITY")
        sizes = [1] * (len(shape) - value.dim()) + list(value.shape)
        terms = [
            f"i / {math.prod(shape[k + 1 :])} % {size} * {math.prod(sizes[k + 1 :])}"
            for k, size in enumerate(sizes)
            if size > 1
        ]
        return f"{self.name(value)}[{'i' if sizes == list(shape) else ' + '.join(terms) or 0}]"

    def add(self, call: Call) -> None:
        name, args, result = call.function.__name__, call.args, call.result
        y, count = self.name(result, is_constant=False), result.numel()
        if name in _ELEMENTWISE:
            value = _ELEMENTWISE[name].format(*[self._element(x, result.shape) for x in args])
            code = f"FOR(i, {count}) {y}[i] = {value};"
        elif name == "index_select" and args[1] == 0:
            n, x, index = args[0][0].numel(), self.name(args[0]), self.name(args[2])
            code = f"FOR(i, {count}) {y}[i] = {x}[{index}[i / {n}] * {n} + i % {n}];"
        elif name in _MOVES:
            code = self._move(call, y)
        elif name == "linear":
            x, weight, (wide, deep) = self.name(args[0]), self.name(args[1]), args[1].shape
            bias = "0" if args[2] is None else f"{self.name(args[2])}[j]"
            self.products += count * deep
            simd = '_Pragma("omp simd reduction(+:s)")' * (deep > 8)
            code = (
                f"FOR(i, {count // wide}) FOR(j, {wide}) {{ float s = 0; {simd} FOR(k, {deep}) "
                f"s += {x}[i * {deep} + k] * {weight}[j * {deep} + k]; "
                f"{y}[i * {wide} + j] = s + {bias}; }}"
            )
        else:
            axes = np.atleast_1d(args[1]).tolist() if name in _BY_ROW else [-1]
            n = math.prod(args[0].shape[axes[0] :])
            picks_one = name != "gather" or count * n == args[0].numel()
            if axes != list(range(args[0].dim()))[axes[0] :] or not picks_one:
                raise NotImplementedError
            names = [self.name(x) if isinstance(x, Tensor) else "" for x in args]
            code = (
                f"FOR(i, {args[0].numel() // n}) {{ const long n = {n}; auto y = {y}; "
                f"auto x = {names[0]} + i * n; {_BY_ROW[name].format(*names)} }}"
            )
        self.lines.append(code)

    def _move(self, call: Call, y: str) -> str:
        """Moving elements: make the same call on their numbers, to see where each one goes."""
        if self._varying.intersection(map(id, tree_leaves((call.args[1:], call.kwargs)))):
            raise NotImplementedError  # where the elements go would change from call to call
        is_cat = isinstance(call.args[0], list | tuple)
        parts, numbered, first = call.args[0] if is_cat else [call.args[0]], [], 0
        for part in parts:
            numbered.append(torch.arange(first, first := first + part.numel()).view(part.shape))
        moved = call.function(numbered if is_cat else numbered[0], *call.args[1:], **call.kwargs)
        loops, sources = [], moved.flatten()
        for part, numbers in zip(parts, numbered, strict=True):
            places = torch.isin(sources, numbers).nonzero().flatten()
            to, of = self.name(places), self.name(sources[places] - numbers.min())
            loops.append(f"FOR(i, {len(places)}) {y}[{to}[i]] = {self.name(part)}[{of}[i]];")
        return " ".join(loops)


def to_native(
    calls: Sequence[Call], inputs: Sequence[Tree], output: Sequence[Tree]
) -> Callable[..., Any] | None:
    """A function of trees of arrays, or `None` if NumPy should do the work after all."""
    leaves = {path: x for path, x in flatten(dict(enumerate(inputs))).items() if x is not None}
    try:
        writer = _Writer(list(leaves.values()))
        for call in calls:
            writer.add(call)
        if writer.products > _MOST_PRODUCTS:
            return None
        function = _built(f'{_HEADER}extern "C" void run(void **p) {{\n{"".join(writer.lines)}}}')
    except (NotImplementedError, OSError, subprocess.CalledProcessError):
        return None
    arrays = list(writer.arrays.values())
    table = (ctypes.c_void_p * len(arrays))(*[array.ctypes.data for array in arrays])
    slots = [(path, writer.arrays[id(leaf)]) for path, leaf in leaves.items()]
    results = [x if x is None else map_leaves(lambda t: writer.arrays[id(t)], x) for x in output]
    lock, copy = threading.Lock(), np.ndarray.copy

    def run(*given: Tree, _alive: Any = arrays) -> list[Tree]:
        with lock:  # the arrays are shared between calls
            for path, slot in slots:
                slot[...] = given[path[0]] if len(path) == 1 else leaf_at(given, path)  # type: ignore[call-overload]
            function(table)
            return [x if x is None else map_leaves(copy, x) for x in results]

    return run


def _built(source: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        library = os.path.join(folder, "acting.so")
        flags = ["-O3", "-march=native", "-fopenmp-simd", "-fno-math-errno", "-shared", "-fPIC"]
        command = [compiler(), *flags, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=source.encode(), capture_output=True, check=True)
        return ctypes.PyDLL(library).run
