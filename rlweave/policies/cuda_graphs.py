"""Replays updates and acting on a GPU as CUDA graphs: one launch, in place of one a kernel."""

import gc
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rlweave.framework.tree import Tree, map_leaves
from rlweave.policies.joining import Step
from rlweave.policies.replaying import Replay

# A graph takes milliseconds to capture, and keeps its memory. So where tensors keep moving, or
# their shapes keep changing, those after this many are launched kernel by kernel.
MOST_CAPTURES = 8


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps out what would break a capture, and with it torch's generator."""
    mode, collects = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")  # torch then refuses to wait, before CUDA does
        gc.disable()  # it might free another graph
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            if collects:
                gc.enable()


def _capture(function: Callable[[], Any], device: torch.device) -> tuple[Step, Any] | None:
    """Note the kernels of a function that has run before, and do not run them.

    Gives their replay and the buffers of its results, or `None` if it waits for the GPU part-way.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    capturing = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    try:
        with warnings.catch_warnings(), torch.no_grad(), torch.cuda.device(device):
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            with capturing, _undisturbed():
                return graph.replay, function()
    except RuntimeError:
        return None


class CudaReplay(Replay):
    """`Replay` for code that runs on a GPU. `devices` are the types that the code touches."""

    def __init__(self, call: Any, changes: Collection[int], devices: Collection[str]) -> None:
        super().__init__(call, changes)
        self.is_replayable = set(devices) == {"cuda"}  # a graph would leave out the CPU's part
        self._has_run, self._captures = False, 0

    def __call__(self, arguments: list[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad():
            if self._has_run:
                return super().__call__(arguments)
            self._has_run = True  # the first call loads the kernels, which cannot be captured
            self.is_replayable &= all(isinstance(x, Tensor) for x in arguments)
            return self._call(arguments)

    def _fill(self, arguments: list[Tensor], addresses: list[int]) -> None:
        for k, size in self._copied.items():
            span = (size // arguments[k].element_size(),), (1,)
            self._held[k].as_strided(*span).copy_(arguments[k].as_strided(*span))

    def _noted(self) -> tuple[list[Step], tuple[Tensor, ...]] | None:
        self._captures += 1
        if self._captures > MOST_CAPTURES:
            return None
        captured = _capture(lambda: self._call(self._held.copy()), self._held[0].device)
        return captured and ([captured[0]], tuple(captured[1]))


class _Reads(TorchFunctionMode):
    """Finds the tensors that a function reads and did not make, such as weights."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: set[Tensor] = set()
        self._made: set[Tensor] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.tensors |= _tensors_in((args, kwargs)) - self._made
        self._made |= _tensors_in(result)
        return result


def _tensors_in(value: Any) -> set[Tensor]:
    return {leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)}


def _present(trees: Sequence[Tree]) -> dict[int, Tree]:
    return {place: tree for place, tree in enumerate(trees) if tree is not None}


def _pinned_like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, pin_memory=True)


def _fetch(host: Tensor, x: Tensor) -> None:
    host.copy_(x.contiguous(), non_blocking=True)


class CudaFunction:
    """A function from arrays to arrays, for inputs of one shape. Its graph has the copies too."""

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[Tree], device: torch.device
    ) -> None:
        given = map_leaves(lambda x: _pinned_like(x).copy_(x), _present(inputs))

        def on_device() -> Sequence[Tree]:
            sent = map_leaves(lambda x: x.to(device, non_blocking=True), given)
            return function(*map(sent.get, range(len(inputs))))

        with torch.no_grad(), _Reads() as reads:
            example = on_device()
        results = map_leaves(_pinned_like, _present(example))
        captured = _capture(lambda: map_leaves(_fetch, results, _present(on_device())), device)
        self.replay = captured and captured[0]
        self._inputs, self._results = (map_leaves(Tensor.numpy, x) for x in (given, results))
        self._places, self._device = range(len(example)), device
        self._weights = list(reads.tensors)
        self._addresses = [*map(Tensor.data_ptr, self._weights)]

    def is_current(self) -> bool:
        return [*map(Tensor.data_ptr, self._weights)] == self._addresses

    def run(self, *inputs: Tree) -> list[Tree]:
        map_leaves(np.copyto, self._inputs, dict(enumerate(inputs)))
        self.replay()  # type: ignore[misc]
        torch.cuda.current_stream(self._device).synchronize()
        return [*map(map_leaves(np.ndarray.copy, self._results).get, self._places)]
