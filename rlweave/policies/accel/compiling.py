"""Runs a whole update (forward, gradients, clipping, optimiser, targets) as one compiled graph."""

import os
import shutil
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlweave.framework.errors import RlweaveWarning
from rlweave.framework.tree import Path, flatten, leaf_at
from rlweave.policies.accel.cxx import compiler
from rlweave.policies.accel.replaying import Replay
from rlweave.policies.accel.rewrites import rational_tanh, thin_product

Output = dict[str, Tensor]


class _GraphCall(NamedTuple):
    graph: Callable[[list[Any]], Sequence[Tensor]]
    arguments: Sequence[Any]
    results: Sequence[Tensor]

    def matches(self, arguments: Sequence[Any], results: Sequence[Tensor]) -> bool:
        """Whether it took and gave these very tensors."""
        return [*map(id, (*self.arguments, *self.results))] == [*map(id, (*arguments, *results))]


class _Shortcut:
    """Calls a graph's kernels directly. For a small update, torch's layers above them are slow.

    Their guards watch the Python state that the code read. In stock code only inputs can change.
    """

    def __init__(self, call: _GraphCall, leaves: dict[Path, Any], output: Output) -> None:
        paths = {id(leaf): path for path, leaf in leaves.items()}
        places = {id(result): k for k, result in enumerate(call.results)}
        self._graph, self._arguments = call.graph, list(call.arguments)
        self._slots = [
            (k, paths[id(x)], (x.shape, x.stride(), x.dtype))
            for k, x in enumerate(call.arguments)
            if id(x) in paths
        ]
        self._outputs = [(name, places[id(value)]) for name, value in output.items()]

    def __call__(self, inputs: Any) -> Output | None:
        """The update's output, or `None` if the graph does not fit these inputs."""
        arguments = self._arguments.copy()
        for k, path, form in self._slots:
            x = arguments[k] = leaf_at(inputs, path)
            if (x.shape, x.stride(), x.dtype) != form:
                return None
        results = self._graph(arguments)
        return {name: results[k] for name, k in self._outputs}


class CompiledUpdate:
    """Calls `update` compiled. If it cannot be compiled, warns once and calls it as it is."""

    def __init__(
        self, update: Callable[..., Output], device: torch.device, is_stock: Callable[[], bool]
    ) -> None:
        self._update, self._on_cuda, self._is_stock = update, device.type == "cuda", is_stock
        self._compiled: Callable[..., Output] | None = None
        self._shortcuts: dict[Any, _Shortcut | None] = {}
        self._last_call: _GraphCall | None = None
        self.is_eager = False
        if not shutil.which(compiler()):
            self._give_up("there is no C++ compiler; install g++, or name one in CXX")

    def __call__(self, batch: dict[str, Any], *rest: Any) -> Output:
        if self.is_eager:
            return self._update(batch, *rest)
        inputs = (batch, *rest)
        variant = *batch, *[None if type(x) is Tensor else x for x in rest]
        shortcut = self._shortcuts.get(variant)
        output = shortcut(inputs) if shortcut else None
        if output is None:
            output = self._guarded(inputs)
            if variant not in self._shortcuts:
                self._shortcuts[variant] = self._shortcut(inputs, output)
            self._last_call = None
        return output

    def _guarded(self, inputs: tuple[Any, ...]) -> Output:
        self._compiled = self._compiled or self._compile()
        # The setting lets `torch.autograd.grad` stay inside the graph.
        config, errors = torch._dynamo.config, torch._dynamo.exc
        before, config.trace_autograd_ops = config.trace_autograd_ops, True
        try:
            output = self._compiled(*inputs)
        except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
            reason = _explain(error)
        else:
            # The next replay of a CUDA graph overwrites its outputs.
            return {name: x.clone() for name, x in output.items()} if self._on_cuda else output
        finally:
            config.trace_autograd_ops = before
        # Nothing has run yet. A plain bug in the update raises here, in its ordinary form.
        output = self._update(*inputs)
        self._give_up(reason)
        return output

    def _shortcut(self, inputs: tuple[Any, ...], output: Output) -> _Shortcut | None:
        leaves = flatten(dict(enumerate(inputs)))
        are_distinct = len(set(map(id, leaves.values()))) == len(leaves)
        if self._last_call is None or not are_distinct or not self._is_stock():
            return None
        return _Shortcut(self._last_call, leaves, output)

    def _compile(self) -> Callable[..., Output]:
        with warnings.catch_warnings():  # Inductor loads this, and it uses deprecated calls
            warnings.simplefilter("ignore", DeprecationWarning)
            import_module("torch.utils.mkldnn")
        how: Any = {"mode": "reduce-overhead"} if self._on_cuda else {"backend": self._for_cpu}
        how["isolate_recompiles"] = True  # policies share their code, but not their graphs
        return torch.compile(self._update, fullgraph=True, dynamic=False, **how)

    def _for_cpu(self, module: Any, examples: Any) -> Callable[..., Any]:
        options = {
            "size_asserts": False,  # the guards, or the shortcut, have checked the inputs
            "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add
        }
        inductor, inner_calls = import_module("torch._inductor.compile_fx"), []

        def compile_and_watch(*args: Any, **kwargs: Any) -> Any:
            code = inductor.compile_fx_inner(*args, **kwargs)
            kernels = Replay(code.current_callable, code.mutated_input_idxs)

            def watched(arguments: list[Any]) -> Any:
                code.current_callable = kernels  # once is enough
                inner_calls.append(_GraphCall(kernels, arguments.copy(), kernels(arguments)))
                return inner_calls[0].results

            code.current_callable = watched
            return code

        rewrites = {
            **import_module("torch._inductor.decomposition").select_decomp_table(),
            torch.ops.aten.mm.default: lambda a, b: thin_product(None, a, b),
            torch.ops.aten.addmm.default: thin_product,
            torch.ops.aten.tanh.default: rational_tanh,
        }
        # That cache would skip `compile_and_watch`. The slow part, the C++, has its own.
        with import_module("torch._functorch.config").patch(enable_autograd_cache=False):
            graph = inductor.compile_fx(module, examples, compile_and_watch, options, rewrites)

        def recorded(*arguments: Any) -> Any:
            results = graph(*arguments)
            # The kernels alone will do only if the layers around them added nothing.
            if inner_calls and (call := inner_calls.pop()).matches(arguments, results):
                self._last_call = call
            return results

        return recorded

    def _give_up(self, reason: str) -> None:
        self.is_eager = True
        message = f"the update runs eagerly, not compiled: {reason}"
        warnings.warn(message, RlweaveWarning, stacklevel=3)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": None, "_shortcuts": {}}  # a copy has its own weights


def _explain(error: Exception) -> str:
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return (
            "it kept recompiling, because a batch's shape or a Python value that it reads keeps "
            "changing; hold such a value in a tensor"
        )
    what = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
    frames = getattr(error, "real_stack", None) or []
    libraries = tuple(os.path.dirname(p) for p in (torch.__file__, os.path.dirname(__file__)))
    theirs = [frame for frame in frames if not frame.filename.startswith(libraries)]
    if not frames:
        return what
    frame = (theirs or frames)[-1]
    return f"{frame.name} ({frame.filename}:{frame.lineno}) cannot be compiled: {what}"
