"""Replays a compiled graph's kernels over buffers that stay, as a CUDA graph does on a GPU.

Between its kernels, the code that Inductor writes makes tensors and views. In a small update
that takes longer than the kernels do.
"""

import ctypes
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlweave.policies.accel.products import bound_product

Step = Callable[[], Any]

_KERNEL_PREFIX = "cpp_fused"
# Operations that write into a given buffer: seeds for dropout, and the gradient of `gather`.
_WRITERS = {"randint": "low_out", "scatter_reduce_": "two"}
# All else that replayable code may name, besides dtypes and constant tensors.
_KNOWN_NAMES = frozenset(
    {"clear", "torch", "empty_strided_cpu", "reinterpret_tensor"}
    | {"extern_kernels", "mm", "addmm", "bmm", "aten", *_WRITERS, *_WRITERS.values()}
    | {"ops", "sort", "stable", "assert_alignment"}
)


class Replay:
    """Stands for Inductor's `call`. Code that does more than run kernels is called as it is.

    An argument that moves between calls, as a batch does, is copied to a buffer of its own. If one
    that the graph `changes` has moved, the calls are recorded again.
    """

    def __init__(self, call: Any, changes: Collection[int]) -> None:
        self._call, self._changes = call, changes
        self.is_replayable = _runs_only_kernels(call)
        self.may_draw = not self.is_replayable or "randint" in call.__code__.co_names
        self._held: list[Tensor] = []  # the arguments that `_steps` read
        self._addresses: list[int] = []
        self._copied: dict[int, int] = {}  # by an argument's place, the bytes that it spans
        self._forms: list[Any] = []
        self._steps: list[Step] = []
        self._results: tuple[Tensor, ...] = ()
        self._arrays: list[np.ndarray] = []  # the same, where NumPy can view them all

    def __call__(self, arguments: list[Tensor]) -> Sequence[Tensor]:
        self._forms = self._forms or [*map(_form, arguments)]
        if self.is_replayable and not self._load(arguments):
            self._record(arguments)
        if not self.is_replayable:
            with torch.no_grad():
                return self._call(arguments)
        return self._replay()

    def try_with(self, arguments: list[Tensor]) -> Sequence[Tensor] | None:
        """For a caller that torch's guards have not vetted. `None` if a tensor has another form."""
        if self.is_replayable and self._load(arguments):
            return self._replay()
        return self(arguments) if [*map(_form, arguments)] == self._forms else None

    def _replay(self) -> Sequence[Tensor]:
        for step in self._steps:
            step()
        if self._arrays:  # a third quicker than torch's copies
            return [*map(torch.from_numpy, map(np.array, self._arrays))]
        return [x.clone() for x in self._results]

    def _load(self, arguments: list[Tensor]) -> bool:
        """Fill the buffers. False if another argument has moved."""
        addresses, held = [*map(Tensor.data_ptr, arguments)], self._addresses
        for k, size in self._copied.items():
            ctypes.memmove(held[k], addresses[k], size)
            addresses[k] = held[k]
        return addresses == held

    def _record(self, arguments: list[Tensor]) -> None:
        self._held = [x.detach() for x in arguments]
        for k, before in enumerate(self._addresses):  # there are none the first time
            x = arguments[k]
            if k in self._copied or (x.data_ptr() != before and k not in self._changes):
                self._held[k] = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
                self._copied[k] = self._held[k].untyped_storage().nbytes()
        self._addresses = [*map(Tensor.data_ptr, self._held)]
        self._load(arguments)
        self._steps, self._results = _recorded(self._call, self._held.copy())
        self.is_replayable = _are_own_tensors(self._results, self._held)
        with suppress(TypeError):  # it has no bfloat16
            self._arrays = [x.numpy() for x in self._results] if self.is_replayable else []


def _form(x: Any) -> Any:
    return (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x


def _runs_only_kernels(call: Any) -> bool:
    return hasattr(call, "__func__") and all(
        name in _KNOWN_NAMES
        or name.startswith(_KERNEL_PREFIX)
        or isinstance(getattr(torch, name, None), torch.dtype)
        or isinstance(call.__globals__.get(name), Tensor)
        for name in call.__code__.co_names
    )


def _recorded(call: Any, arguments: list[Tensor]) -> tuple[list[Step], tuple[Tensor, ...]]:
    """Run `call` with its kernels noted, not run. Gives them, and the buffers of its results."""
    steps: list[Step] = []

    def note(kernel: Callable[..., Any], *operands: Any, **options: Any) -> None:
        steps.append(partial(kernel, *operands, **options))

    def mm(a: Tensor, b: Tensor, *, out: Tensor) -> None:
        steps.append(bound_product(None, a, b, out) or partial(torch.mm, a, b, out=out))

    def addmm(bias: Tensor, a: Tensor, b: Tensor, *, out: Tensor, **scales: Any) -> None:
        own = bound_product(bias, a, b, out) if set(scales.values()) <= {1} else None
        steps.append(own or partial(torch.addmm, bias, a, b, out=out, **scales))

    def sort(x: Tensor, **how: Any) -> Any:
        out = torch.sort(x, **how)
        note(torch.sort, x, **how, out=out)
        return out

    scope = {
        name: partial(note, value) if name.startswith(_KERNEL_PREFIX) else value
        for name, value in call.__globals__.items()
    }
    scope["extern_kernels"] = SimpleNamespace(mm=mm, addmm=addmm, bmm=partial(note, torch.bmm))
    scope["aten"] = aten = SimpleNamespace(sort=SimpleNamespace(stable=sort))
    dtypes = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
    scope["torch"] = SimpleNamespace(ops=SimpleNamespace(aten=aten), **dtypes)
    for name, overload in _WRITERS.items():
        operation = getattr(getattr(torch.ops.aten, name), overload)
        setattr(aten, name, SimpleNamespace(**{overload: partial(note, operation)}))
    results = FunctionType(call.__code__, scope)(call.__self__, arguments)
    return steps, results


def _is_dense(x: Tensor) -> bool:
    """Whether its elements fill one stretch of memory, once each, so that a clone lies alike."""
    return torch.empty_like(x).stride() == x.stride()


def _are_own_tensors(results: Sequence[Any], arguments: Sequence[Tensor]) -> bool:
    """Whether clones can stand for the results: torch rebuilds views from how they lie."""
    if not all(isinstance(x, Tensor) and _is_dense(x) and not x.storage_offset() for x in results):
        return False
    places = {x.data_ptr() for x in results} - {x.data_ptr() for x in arguments}
    return len(places) == len({*map(id, results)})
