"""Runs a whole update (forward, gradients, clipping, optimiser, targets) as one compiled graph."""

import os
import shutil
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from rlweave.framework.errors import RlweaveWarning


class CompiledUpdate:
    """Calls `update` compiled. If it cannot be compiled, warns once and calls it as it is."""

    def __init__(self, update: Callable[..., Any], device: torch.device) -> None:
        self._update, self._device = update, device
        self._compiled: Callable[..., Any] | None = None
        self.is_eager = False
        if shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")):
            return
        self._give_up("there is no C++ compiler; install g++, or name one in CXX")

    def __call__(self, *inputs: Any) -> Any:
        if self.is_eager:
            return self._update(*inputs)
        if self._compiled is None:
            self._compiled = self._compile()
        try:
            # The setting lets `torch.autograd.grad` stay inside the graph.
            with torch._dynamo.config.patch(trace_autograd_ops=True):
                output = self._compiled(*inputs)
        except (
            torch._dynamo.exc.TorchDynamoException,
            torch._dynamo.exc.FailOnRecompileLimitHit,
        ) as error:
            # Nothing has run yet. A plain bug in the update raises here, in its ordinary form.
            output = self._update(*inputs)
            self._give_up(_explain(error))
        if self._device.type == "cuda":  # the next replay overwrites a CUDA graph's outputs
            output = {name: value.clone() for name, value in output.items()}
        return output

    def _compile(self) -> Callable[..., Any]:
        with (
            warnings.catch_warnings()
        ):  # Inductor loads this, and it uses deprecated parts of torch
            warnings.simplefilter("ignore", DeprecationWarning)
            import_module("torch.utils.mkldnn")
        on_cuda = self._device.type == "cuda"
        return torch.compile(
            self._update,
            fullgraph=True,
            dynamic=False,
            isolate_recompiles=True,  # policies share their code, but not their compiled graphs
            options={"triton.cudagraphs": True} if on_cuda else {"cpp_wrapper": True},
        )

    def _give_up(self, reason: str) -> None:
        self.is_eager = True
        message = f"the update runs eagerly, not compiled: {reason}"
        warnings.warn(message, RlweaveWarning, stacklevel=3)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": None}  # a copy compiles for its own weights


def _explain(error: Exception) -> str:
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return (
            "it kept recompiling, because a batch's shape or a Python value that it reads keeps "
            "changing; hold such a value in a tensor"
        )
    what = str(error).strip().splitlines()[0]
    frames = getattr(error, "real_stack", None) or []
    libraries = tuple(os.path.dirname(p) for p in (torch.__file__, os.path.dirname(__file__)))
    theirs = [frame for frame in frames if not frame.filename.startswith(libraries)]
    if not frames:
        return what
    frame = (theirs or frames)[-1]
    return f"{frame.name} ({frame.filename}:{frame.lineno}) cannot be compiled: {what}"
