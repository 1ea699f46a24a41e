"""Finds all the Python state that a function could read, so that a recording of it can be trusted.

It follows the names in the function's code through its globals, its closure and the objects that
those hold. So it may find too much, which costs only speed. Where it meets something that it cannot
watch, such as a file, a clock, a NumPy array or a random generator, there is no recording.
"""

import argparse
import builtins
import dis
import enum
import functools
import sys
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.policies.watch import LIVE_TABLES, MODULE_TABLES, Watch

_MOST_OBJECTS = 5_000  # a model this large gains nothing from a recording
_PURE = (
    *("torch", "numpy", "math", "operator", "_operator", "functools", "_functools", "itertools"),
    *("typing", "collections", "abc", "contextlib", "dataclasses", "builtins", "enum", "types"),
    "rlweave.framework",
)
_IMPURE_BUILTINS = frozenset({"print", "open", "input", "eval", "exec", "globals", "breakpoint"})
_CONSTANTS = (
    *(int, float, complex, bytes, slice, range, enum.Enum, np.generic, np.dtype),
    *(types.NoneType, types.EllipsisType, types.UnionType, torch.dtype, torch.device),
)
_BUILDING = frozenset({"__init__", "__new__", "__post_init__"})
_NEVER_RUN = _BUILDING | {"__init_subclass__", "__setattr__", "__getstate__", "__setstate__"}
_NEVER_RUN |= {"__repr__", "__eq__", "__hash__", "__delattr__", "__reduce__", "__deepcopy__"}
# With one of these, code reaches a module's parts without naming them.
_ANY_PART = frozenset({"children", "modules", "parameters", "buffers", "state_dict", "_modules"})


class _Unwatchable(Exception):
    pass


class Reads(Watch):
    tensors: set[int]  # the ids of those that the function can reach


def watch_reads(
    function: Any, *, known: Watch | None = None, addresses: bool = True
) -> Reads | None:
    """Holds while nothing that the function could read has changed, but for tensors' contents.

    If it has `separate_parts`, the names in one part's code are not followed in another's objects.

    Args:
        known: A watch that the caller checks too, whose containers can be left out.
        addresses: Whether to notice a tensor that is given new memory, as by `weight.data = …`.
    """
    walk = _Walk()
    try:
        for part in getattr(function, "separate_parts", [function]):
            walk.run(part)
    except (_Unwatchable, RecursionError):
        return None
    hooks = [x for x in vars(nn.modules.module).values() if isinstance(x, dict)]  # on all modules
    tables = [x for x in hooks if x is not vars(builtins)]
    covered = known.covers() if known else ()
    containers = [x for x in (*walk.containers, *tables) if id(x) not in covered]
    readings = [(Tensor.data_ptr, walk.tensors)] * addresses
    watch = Reads(containers, walk.attributes, walk.entries, readings)
    watch.tensors = set(map(id, walk.tensors))
    return watch


def _is_pure(module: str | None) -> bool:
    return f"{module}.".startswith(tuple(f"{name}." for name in _PURE)) and "random" not in str(
        module
    )


def _require_source(module: str | None) -> None:
    """The rest of the standard library is where clocks, files and loggers are."""
    if "random" in str(module) or str(module).partition(".")[0] in sys.stdlib_module_names:
        raise _Unwatchable


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes that the code may name, and its globals."""
    attributes, used = set(), set()
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            used.add("exec")
        elif "GLOBAL" in step.opname:
            used.add(step.argval)
        elif step.opcode in dis.hasname:
            attributes.add(step.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _names_in(constant)
            attributes, used = attributes | inner[0], used | inner[1]
        parts = constant if isinstance(constant, tuple) else [constant]
        attributes.update(x for x in parts if isinstance(x, str) and x.isidentifier())
    return frozenset(attributes - _NEVER_RUN), frozenset(used)


class _Walk:
    def __init__(self) -> None:
        self.containers: list[Any] = []
        self.attributes: list[tuple[Any, str]] = []
        self.entries: list[tuple[Any, str]] = []
        self.tensors: list[Tensor] = []

    def run(self, root: Any) -> None:
        self._names: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._holders: list[tuple[Any, set[str]]] = []  # each with the names followed so far
        self._visit(root)
        progress = None
        while progress != (progress := (len(self._names), len(self._seen))):
            for holder, followed in self._holders:  # it grows meanwhile
                self._follow(holder, followed)
        uses_numpy = any(x is np for x in self._seen.values())
        if uses_numpy and "random" in self._names:
            raise _Unwatchable

    def _visit(self, value: Any) -> None:
        if isinstance(value, str):
            self._names.update({value} - _NEVER_RUN)
        if isinstance(value, (str, *_CONSTANTS)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self._seen) > _MOST_OBJECTS:
            raise _Unwatchable
        for part in self._parts(value):
            self._visit(part)

    def _parts(self, value: Any) -> list[Any]:
        """Notes what to watch of the value itself, and gives what it leads to."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return []
        if isinstance(value, dict | list | set | tuple | frozenset):
            self.containers += [value] * isinstance(value, dict | list | set)
            self._hold_type(value)
            return [*value, *value.values()] if isinstance(value, dict) else list(value)
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, types.BuiltinFunctionType):
            return [value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            return [getattr(value, name, None) for name in ("fget", "func", "__func__")]
        if isinstance(value, types.ModuleType | type):
            return self._namespace_parts(value)
        return self._object_parts(value)

    def _function_parts(self, function: Any) -> list[Any]:
        if hasattr(function, "is_untraced"):
            return []
        cells, scope = function.__closure__ or (), function.__globals__
        home, is_ours = scope.get("__name__"), str(scope.get("__name__")).startswith("rlweave.")
        if _is_pure(home):  # such as `torch.no_grad()` around a function
            return [getattr(function, "__wrapped__", None)]
        _require_source(home)
        attributes, used = _names_in(function.__code__)
        if (used - scope.keys()) & _IMPURE_BUILTINS:
            raise _Unwatchable
        self._names |= attributes
        names = [name for name in used if name in scope]
        named = zip(function.__code__.co_freevars, cells, strict=True)
        cells = [cell for name, cell in named if name != "__class__"]
        if not is_ours:  # ours are never assigned again
            self.entries += [(scope, name) for name in names]
        self.attributes += [(cell, "cell_contents") for cell in cells]
        defaults = [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        return [*defaults, *(scope[name] for name in names), *(c.cell_contents for c in cells)]

    def _namespace_parts(self, value: Any) -> list[Any]:
        home = value.__module__ if isinstance(value, type) else value.__name__
        if _is_pure(home):
            return []
        _require_source(home)
        self._holders.append((value, set()))
        made = value.__mro__ if isinstance(value, type) else ()
        return [vars(k).get(n) for k in made if not _is_pure(k.__module__) for n in _BUILDING]

    def _object_parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, np.ufunc) or kind.__module__.startswith(("torch._ops", "typing")):
            return []
        is_open = hasattr(value, "__dict__") or hasattr(kind, "__slots__")
        if not is_open or isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            raise _Unwatchable
        if not isinstance(value, types.SimpleNamespace | argparse.Namespace):
            _require_source(kind.__module__)
        self._holders.append((value, set()))
        if not isinstance(value, argparse.Namespace):
            self._hold_type(value)
        if not isinstance(value, nn.Module):
            return []
        tables = [vars(value)[name] for name in LIVE_TABLES]
        self.containers += [vars(value), *tables]
        hooks = [vars(value)[name] for name in LIVE_TABLES if "ward" in name]
        parts = [vars(value).get("forward"), *(x for table in hooks for x in table.values())]
        if any(_is_pure(k.__module__) for k in kind.__mro__[: kind.__mro__.index(nn.Module)]):
            # One of torch's layers, whose code is not searched for names.
            parts += [*value.children(), *value.parameters(False), *value.buffers(False)]
            parts += [x for x in vars(value).values() if isinstance(x, Tensor)]
        return parts

    def _hold_type(self, value: Any) -> None:
        kind = type(value)
        if not _is_pure(kind.__module__) and all(kind is not each for each, _ in self._holders):
            self._holders.append((kind, set()))

    def _follow(self, holder: Any, followed: set[str]) -> None:
        """Visit those of its attributes that any code so far has named."""
        if isinstance(holder, type):
            kinds = [k for k in holder.__mro__ if not _is_pure(k.__module__)]
            members = [(k, name, x) for k in kinds for name, x in vars(k).items()]
            for kind, name, member in members:
                is_implied = name == "forward" or (name.startswith("__") and callable(member))
                is_wanted = name in self._names or (is_implied and name not in _NEVER_RUN)
                is_slot = isinstance(
                    member, types.MemberDescriptorType | types.GetSetDescriptorType
                )
                if is_wanted and not is_slot and (key := f"{id(kind)}.{name}") not in followed:
                    followed.add(key)
                    if not kind.__module__.startswith("rlweave."):
                        self.attributes.append((holder, name))
                    self._visit(None if type(member).__name__ == "_tuplegetter" else member)
            return
        own = dict(getattr(holder, "__dict__", {}))
        slots = [x for kind in type(holder).__mro__ for x in getattr(kind, "__slots__", ())]
        own |= {name: getattr(holder, name) for name in slots if hasattr(holder, name)}
        wanted = self._names
        if isinstance(holder, nn.Module):
            parts = dict(holder.named_children()) | dict(holder.named_buffers(recurse=False))
            parts |= dict(holder.named_parameters(recurse=False))
            own = {name: x for name, x in own.items() if name not in MODULE_TABLES} | parts
            wanted = wanted | parts.keys() if wanted & _ANY_PART else wanted
        elif not isinstance(holder, types.ModuleType):  # an instance may shadow its class later
            own |= {n: getattr(holder, n) for n in wanted - own.keys() if _is_plain(holder, n)}
        for name in (wanted & own.keys()) - followed:
            followed.add(name)
            self.attributes += [(holder, name)] * (not isinstance(holder, nn.Module))
            self._visit(own[name])


def _is_plain(holder: Any, name: str) -> bool:
    """Whether its class has a value of that name, as opposed to a method or a property."""
    is_there = not name.startswith("__") and hasattr(type(holder), name)
    return is_there and not hasattr(getattr(type(holder), name), "__get__")
