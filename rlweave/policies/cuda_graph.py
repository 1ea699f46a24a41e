"""Replays a function's CUDA kernels with one launch. On small networks, launching is the cost."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlweave.framework.tree import Tree, flatten, leaf_at, map_leaves


class CudaGraph:
    """Records `function(*inputs)` without running it, so no weight changes.

    The function must have run once on such inputs, and must read no Python state that changes.
    `held` are the tensors that it uses besides its inputs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Tree],
        held: Iterable[Tensor],
        device: torch.device,
    ) -> None:
        own = map_leaves(lambda x: x.clone() if type(x) is Tensor else x, dict(enumerate(inputs)))
        self._slots = [(path, x) for path, x in flatten(own).items() if type(x) is Tensor]
        self._held = list(held)
        self._addresses = [*map(Tensor.data_ptr, self._held)]
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream(device)
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._output = function(*own.values())

    def is_current(self) -> bool:
        """False once a weight has been given new memory, as by `weight.data = …`."""
        return [*map(Tensor.data_ptr, self._held)] == self._addresses

    def replay(self, inputs: Any) -> Any:
        """The output, which the next replay overwrites; `None` if the inputs do not fit."""
        for path, slot in self._slots:
            x = leaf_at(inputs, path)
            if x.shape != slot.shape or x.dtype != slot.dtype:
                return None
            slot.copy_(x)
        self._graph.replay()
        return self._output
