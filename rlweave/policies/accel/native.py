"""Turns a recording of a small acting function into one C function, for compiled policies.

A call to a torch-compiled graph costs more than a whole small network does, and each NumPy call
about as much as a layer. Shapes are fixed, so every recorded call is one plain loop.
"""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlweave.framework.tree import Tree, flatten
from rlweave.policies.accel.cxx import build
from rlweave.policies.accel.products import bound_product
from rlweave.policies.accel.rewrites import TANH_P, TANH_Q

_MOST_SLOW_STEPS = 200_000  # of products and moves in plain loops; past this, NumPy wins
_TYPES = {torch.float32: "float", torch.int64: "long long", torch.bool: "bool"}
_TYPES |= {torch.int32: "int", torch.int8: "signed char", torch.uint8: "unsigned char"}

# Comparisons are written so that a NaN passes through, as it does in torch.
_ELEMENTWISE = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"},
    **{"eq": "{0} == {1}", "neg": "-{0}", "float": "{0}", "clone": "{0}", "exp": "expf({0})"},
    **{"ge": "{0} >= {1}", "gt": "{0} > {1}", "le": "{0} <= {1}", "lt": "{0} < {1}"},
    **{"__and__": "{0} & {1}", "__or__": "{0} | {1}"},
    **{"sqrt": "sqrtf({0})", "sin": "sinf({0})", "cos": "cosf({0})", "erf": "erff({0})"},
    **{"abs": "fabsf({0})", "log1p": "log1pf({0})", "expm1": "expm1f({0})", "log": "logf({0})"},
    "tanh": "rational_tanh({0})",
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
_MOVES = frozenset({"reshape", "__getitem__", "index_select", "cat"})
_HEADER = f"""#include <math.h>
#define FOR(i, n) for (long i = 0; i < (n); i++)
static inline float rational_tanh(float x) {{
  const float P[] = {{{str(TANH_P)[1:-1]}}}, Q[] = {{{str(TANH_Q)[1:-1]}}};
  float square = x * x > 81 ? 81 : x * x, p = P[0], q = Q[0];
  FOR(k, {len(TANH_P) - 1}) p = p * square + P[k + 1], q = q * square + Q[k + 1];
  const float y = x * p / q;
  return y < -1 ? -1 : y > 1 ? 1 : y;
}}
"""


class Call(NamedTuple):
    name: str
    args: Sequence[Any]
    result: Tensor


def leaves_in(value: Any) -> list[Any]:
    return (
        [x for part in value for x in leaves_in(part)]
        if isinstance(value, list | tuple)
        else [value]
    )


class _Writer:
    """Gives each tensor an array for the C code to point at, and each call a loop."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.arrays: dict[int, np.ndarray] = {}
        self._varying: set[int] = set()  # the ids of inputs and results
        self.lines: list[str] = []
        self.slow_steps = 0
        self.products: list[Any] = []  # those that the code calls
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
            self.lines.append(f"{kind} *t{place} = ({kind} *) p[{place}];")
        return f"t{list(self.arrays).index(id(tensor))}"

    def _element(self, value: Any, shape: Sequence[int]) -> str:
        """`value`, broadcast to `shape`, at the flat place `i`."""
        if not isinstance(value, Tensor):
            # Not in the source, so that another number needs no other build.
            value = torch.tensor(value, dtype=torch.float32 if isinstance(value, float) else None)
        sizes = [1] * (len(shape) - value.dim()) + list(value.shape)
        terms = [
            f"i / {math.prod(shape[k + 1 :])} % {size} * {math.prod(sizes[k + 1 :])}"
            for k, size in enumerate(sizes)
            if size > 1
        ]
        return f"{self.name(value)}[{'i' if sizes == list(shape) else ' + '.join(terms) or 0}]"

    def add(self, call: Call) -> None:
        name, args, result = call.name, call.args, call.result
        y, count = self.name(result, is_constant=False), result.numel()
        if name in _ELEMENTWISE:
            cast = "(float) " * result.is_floating_point()  # or integers would divide as such
            value = _ELEMENTWISE[name].format(
                *[cast + self._element(x, result.shape) for x in args]
            )
            code = f"FOR(i, {count}) {y}[i] = {value};"
        elif name == "index_select" and args[1] == 0:
            n, x, index = args[0][0].numel(), self.name(args[0]), self.name(args[2])
            code = f"FOR(i, {count}) {y}[i] = {x}[{index}[i / {n}] * {n} + i % {n}];"
        elif name in _MOVES:
            self.slow_steps += count
            code = self._move(call, y)
        elif name == "linear":
            code = self._linear(args[0], args[1], args[2], result)
        else:
            if name not in _BY_ROW or not args[0].is_floating_point():
                raise NotImplementedError
            axes = (np.atleast_1d(args[1]) % args[0].dim()).tolist()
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

    def _over(self, tensor: Tensor | None) -> Any:
        """A tensor over the array that stands for this one in the code."""
        return None if tensor is None else torch.from_numpy(self.arrays[id(tensor)])

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, result: Tensor) -> str:
        (wide, deep), count = weight.shape, result.numel()
        a, w, y, b = (t is not None and self.name(t) for t in (x, weight, result, bias))
        rows, out = self._over(x).view(-1, deep), self._over(result).view(-1, wide)
        if product := bound_product(self._over(bias), rows, self._over(weight).t(), out):
            self.products.append(product)
            parts: Any = product.func, *product.args
            pointers = [ctypes.cast(x, ctypes.c_void_p).value for x in parts]
            where = self.name(torch.tensor(pointers))
            return f"((void (*)(void *)) {where}[0])((void *) {where}[1]);"
        self.slow_steps += count * deep
        simd = '_Pragma("omp simd reduction(+:s)")' * (deep > 8)
        return (
            f"FOR(i, {count // wide}) FOR(j, {wide}) {{ float s = 0; {simd} FOR(k, {deep}) "
            f"s += {a}[i * {deep} + k] * {w}[j * {deep} + k]; "
            f"{y}[i * {wide} + j] = s + {f'{b}[j]' if b else 0}; }}"
        )

    def _move(self, call: Call, y: str) -> str:
        """Moving elements: make the same call on their numbers, to see where each one goes."""
        if self._varying.intersection(map(id, leaves_in(call.args[1:]))):
            raise NotImplementedError  # where the elements go would change from call to call
        is_cat = isinstance(call.args[0], list | tuple)
        parts, numbered, first = call.args[0] if is_cat else [call.args[0]], [], 0
        for part in parts:
            numbered.append(torch.arange(first, first := first + part.numel()).view(part.shape))
        moved = getattr(torch if is_cat else Tensor, call.name)(
            numbered if is_cat else numbered[0], *call.args[1:]
        )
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
        for result in flatten(dict(enumerate(output))).values():
            _ = result is None or writer.name(result)
    except (NotImplementedError, KeyError):
        return None
    if writer.slow_steps > _MOST_SLOW_STEPS:
        return None
    source = f'{_HEADER}extern "C" void run(void **p) {{\n{"".join(writer.lines)}}}'
    # The call is too short to be worth releasing the GIL for.
    function = build(source, "-fopenmp-simd", "-fno-trapping-math", loader=ctypes.PyDLL)
    return function and _caller(function, writer, leaves, output)


def _caller(
    function: Any, writer: _Writer, leaves: dict[Any, Tensor], output: Sequence[Tree]
) -> Callable[..., Any]:
    """Copies inputs in and results out, in straight lines: walking the trees takes longer."""

    def copied(tree: Tree) -> str:
        if isinstance(tree, dict):
            return f"{{{', '.join(f'{key!r}: {copied(x)}' for key, x in tree.items())}}}"
        return "None" if tree is None else f"array_{id(tree)}.copy()"

    lines = [
        f"array_{id(leaf)}[...] = inputs{''.join(f'[{key!r}]' for key in path)}"
        for path, leaf in leaves.items()
    ]
    lines += ["function(table)", f"return [{', '.join(map(copied, output))}]"]
    arrays = writer.arrays
    scope: dict[str, Any] = {f"array_{key}": array for key, array in arrays.items()}
    scope["products"] = writer.products
    table = (ctypes.c_void_p * len(arrays))(*[array.ctypes.data for array in arrays.values()])
    scope |= {"function": function, "table": table, "lock": threading.Lock()}  # calls share arrays
    exec("\n  ".join(["def run(*inputs):\n with lock:", *lines]), scope)
    return scope["run"]
