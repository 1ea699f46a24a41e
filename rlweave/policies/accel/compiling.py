"""Runs a whole update (forward, gradients, clipping, optimiser, targets) as one compiled graph."""

import operator
import os
import shutil
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rlweave.framework.edits import Stretch
from rlweave.framework.errors import RlweaveWarning
from rlweave.framework.tree import Path, flatten, leaf_at
from rlweave.policies.accel.cxx import compiler
from rlweave.policies.accel.inductor import GraphCall, replaying_backend
from rlweave.policies.accel.reads import watch_reads
from rlweave.policies.watch import Watch

Output = dict[str, Tensor]
Around = Callable[..., Any]

# Keep `torch.autograd.grad` inside the graph, and compile again when a module gets a hook.
_SETTINGS = {"trace_autograd_ops": True, "skip_nnmodule_hook_guards": False}
_GUARDED = "compiled, behind torch's guards, because "


def obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled here, if that is so."""
    if device.type != "cuda" and not shutil.which(compiler()):
        return "there is no C++ compiler; install g++, or name one in CXX"
    try:
        for name in _SETTINGS:
            getattr(import_module("torch._dynamo.config"), name)
    except (ImportError, AttributeError) as error:
        return f"torch {torch.__version__} cannot compile gradients as we ask ({error})"
    return None


class _Shortcut:
    """Calls a graph's kernels directly. For a small update, torch's layers above them are slow.

    In place of torch's guards, `watch` holds while the update would read the same Python state.
    """

    known: Watch | None = None  # what `watch` leaves to the caller

    def __init__(
        self, call: GraphCall, leaves: dict[Path, Any], output: Output, watch: Watch
    ) -> None:
        paths = {id(leaf): path for path, leaf in leaves.items()}
        places = {id(result): k for k, result in enumerate(call.results)}
        self.graph, self._arguments, self.watch = call.graph, list(call.arguments), watch
        self._slots = [
            (k, paths[id(x)], (x.shape, x.stride(), x.dtype))
            for k, x in enumerate(call.arguments)
            if id(x) in paths
        ]
        self._outputs = [(name, places[id(value)]) for name, value in output.items()]

    def __call__(self, inputs: Any) -> Output | None:
        """The update's output, or `None` if the graph does not stand for this call."""
        arguments = self._arguments.copy()
        for k, path, form in self._slots:
            x = arguments[k] = leaf_at(inputs, path)
            if (x.shape, x.stride(), x.dtype) != form:
                return None
        results = self.graph.try_with(arguments)
        return None if results is None else {name: results[k] for name, k in self._outputs}


class CompiledUpdate:
    """Calls `update` compiled. If it cannot be compiled, warns once and calls it as it is."""

    what = "the update"  # for that warning

    def __init__(
        self, update: Callable[..., Output], device: torch.device, around: Around = operator.call
    ) -> None:
        """`around(function, *inputs)` calls it in the modes and the random state of an update."""
        self._update, self._on_cpu, self._around = update, device.type == "cpu", around
        self._compiled: Callable[..., Output] | None = None
        self._shortcuts: dict[Any, _Shortcut | None] = {}
        self._calls: list[GraphCall] = []  # the backend adds each that a shortcut could repeat
        self._misses = 0  # calls in a row that gave no shortcut
        self.is_eager = False
        self.path = "not run yet"  # how the last call that had to find its way ran, and why

    def __call__(self, batch: dict[str, Any], *rest: Any) -> Output:
        return self.variant(None, None, batch, *rest)

    def variant(self, key: Any, structure: Any, batch: dict[str, Any], *rest: Any) -> Output:
        """`key` names one of the few states between which the update's Python state alternates.

        `structure` is a learner's, whose watch the caller has just seen hold.
        """
        known, stretch = (structure.watch, structure.stretch) if structure else (None, Stretch())
        if self.is_eager:
            stretch.is_open = False
            return self._around(self._update, batch, *rest)
        inputs = (batch, *rest)
        try:
            variant = key, *batch, *[None if type(x) is Tensor else x for x in rest]
            shortcut = self._shortcuts.get(variant)
        except TypeError:  # such as a list among the inputs
            self.path = _GUARDED + "an input is neither a tensor nor a constant"
            stretch.is_open = False
            return self._around(self._guarded, inputs)
        # The watch is of the state between updates, so it is asked before `around` changes modes.
        if shortcut and shortcut.known is known and shortcut.watch.holds_in(stretch):
            output = self._around(shortcut, inputs) if shortcut.graph.may_draw else shortcut(inputs)
            if output is not None:
                self._misses = 0
                return output
        self._misses, stretch.is_open = self._misses + 1, False  # torch may replay side effects
        # Finding what it reads takes milliseconds, so after many misses that is seldom tried.
        may_pay = self._on_cpu and (self._misses < 16 or not self._misses % 256)
        watch = watch_reads(self._update, known=known, addresses=False) if may_pay else None
        self._calls.clear()
        self.path = _GUARDED + "torch replays it on this device"
        output = self._around(self._guarded, inputs)
        # A watch that has failed already shows that the update changes Python state itself.
        is_pure = watch and watch.holds() and (known is None or known.holds())
        self._shortcuts[variant] = shortcut = (
            self._shortcut(inputs, output, watch) if is_pure else None
        )
        if shortcut:
            shortcut.known = known
        if self._on_cpu and not self.is_eager:
            why = "it changes Python state, or reads some that cannot be watched"
            why = "torch does some of its work outside the graph" if is_pure else why
            self.path = "compiled, and called directly" if shortcut else _GUARDED + why
        return output

    def _guarded(self, inputs: tuple[Any, ...]) -> Output:
        self._compiled = self._compiled or self._compile()
        try:
            with _dynamo_settings():
                output = self._compiled(*inputs)
        except Exception as error:
            if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                raise
            reason = _explain(error)
        else:
            # The next replay of a CUDA graph overwrites its outputs.
            return output if self._on_cpu else {name: x.clone() for name, x in output.items()}
        # Nothing has run yet. A plain bug in the update raises here, in its ordinary form.
        output, self.is_eager = self._update(*inputs), True
        self.path = f"eager, because {reason}"
        warnings.warn(f"{self.what} runs eagerly, not compiled: {reason}", RlweaveWarning, 3)
        return output

    def _shortcut(self, inputs: tuple[Any, ...], output: Output, watch: Any) -> _Shortcut | None:
        leaves = flatten(dict(enumerate(inputs)))
        tensors = [leaf for leaf in leaves.values() if isinstance(leaf, Tensor)]
        if len(self._calls) == 1 and len(set(map(id, tensors))) == len(tensors):
            with suppress(KeyError):  # it returns something that the graph did not make
                return _Shortcut(self._calls.pop(), leaves, output, watch)
        return None

    def _compile(self) -> Callable[..., Output]:
        with warnings.catch_warnings():  # Inductor loads this, and it uses deprecated calls
            warnings.simplefilter("ignore")
            with suppress(ImportError):
                import_module("torch.utils.mkldnn")
        how: Any = {"mode": "reduce-overhead"}
        if self._on_cpu:
            how = {"backend": replaying_backend(self._calls) or "inductor"}
        return torch.compile(_with_own_code(self._update), fullgraph=True, dynamic=False, **how)

    def __getstate__(self) -> dict[str, Any]:
        fresh: dict[str, Any] = {"_compiled": None, "_shortcuts": {}, "_calls": []}
        return vars(self) | fresh  # a copy has its own weights


def _with_own_code(update: Callable[..., Output]) -> Callable[..., Output]:
    """torch keeps its graphs by code object, and allows each only a few. Policies share code."""

    def call(*inputs: Any) -> Output:
        return update(*inputs)

    code = call.__code__.replace(co_name=f"update_{id(call):x}")
    return types.FunctionType(code, call.__globals__, closure=call.__closure__)


@contextmanager
def _dynamo_settings() -> Iterator[None]:
    config = import_module("torch._dynamo.config")
    before = {name: getattr(config, name) for name in _SETTINGS}
    try:
        for name, value in _SETTINGS.items():
            setattr(config, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(config, name, value)


def _explain(error: Exception) -> str:
    if "RecompileLimit" in type(error).__name__:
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
