"""A backend for `torch.compile` on the CPU: Inductor, with its kernels replayed.

This is where Inductor's private names are used. If one is missing, plain Inductor takes over.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor

from rlweave.policies.accel.replaying import Replay

_OPTIONS = {
    "size_asserts": False,  # the guards, or the shortcut, have checked the inputs
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add
}


class GraphCall(NamedTuple):
    graph: Replay
    arguments: Sequence[Any]
    results: Sequence[Tensor]


def replaying_backend(calls: list[GraphCall]) -> Callable[..., Any] | None:
    """Adds to `calls` each call for which the kernels alone would have done."""
    try:
        inductor = import_module("torch._inductor.compile_fx")
        compile_fx, compile_inner = inductor.compile_fx, inductor.compile_fx_inner
        autograd = import_module("torch._functorch.config")
        known = import_module("torch._inductor").list_options()
        _ = autograd.enable_autograd_cache
    except (ImportError, AttributeError):
        return None
    options = {name: value for name, value in _OPTIONS.items() if name in known}

    def backend(module: Any, examples: Any) -> Callable[..., Any]:
        inner_calls: list[GraphCall] = []

        def compile_and_watch(*args: Any, **kwargs: Any) -> Any:
            code = compile_inner(*args, **kwargs)
            if hasattr(code, "current_callable") and hasattr(code, "mutated_input_idxs"):
                kernels = Replay(code.current_callable, code.mutated_input_idxs)

                def watched(arguments: list[Any]) -> Any:
                    inner_calls[:] = [GraphCall(kernels, arguments.copy(), kernels(arguments))]
                    return inner_calls[0].results

                code.current_callable = watched
            return code

        # That cache would skip `compile_and_watch`. The slow parts have their own.
        with autograd.patch(enable_autograd_cache=False):
            graph = compile_fx(module, examples, compile_and_watch, options)

        def recorded(*arguments: Any) -> Any:
            results = graph(*arguments)
            if inner_calls:  # the kernels alone will do only if the layers around added nothing
                call = inner_calls.pop()
                if [*map(id, (*call.arguments, *call.results))] == [
                    *map(id, (*arguments, *results))
                ]:
                    calls[:] = [call]
            return results

        return recorded

    return backend
