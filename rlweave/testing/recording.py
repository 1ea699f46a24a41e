"""Watches a context, and puts each read and write down to the middleware that made it."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from rlweave.framework import Context, Middleware
from rlweave.framework.batch import as_dict
from rlweave.framework.context import ARRAY_FIELDS, field_names
from rlweave.framework.declare import Declaration, declaration_of, with_children
from rlweave.framework.dispatch import around_halves

Contents = dict[str, list[Any]]  # by dotted name; the items of a list share their names
_ALIASES = {alias: name for name, alias in ARRAY_FIELDS.items()}  # `ctx.arrays` reads these


class Access(NamedTuple):
    path: tuple[Declaration, ...]  # the middleware, after the combinators around it
    verb: Literal["reads", "reads after", "assigns", "replaces", "adds", "changes", "removes"]
    name: str  # a field, or a leaf such as "trajectories.reward"


@dataclass(eq=False)
class _Call:
    """One call of one middleware."""

    path: tuple[Declaration, ...]
    has_yielded: bool = False
    before: dict[str, Contents] = field(default_factory=dict)  # of each field that it has touched
    assigned: set[str] = field(default_factory=set)  # since `before` was taken


class Recorder:
    """Collects `accesses`. Reading back what one assigned, or one's children did, is not one."""

    def __init__(self, ctx: Context) -> None:
        self.accesses: list[Access] = []
        self._ctx, self._fields = ctx, set(field_names(type(ctx))) - {"metrics"}
        self._calls: list[_Call] = []  # the running one, after its parents
        self._assigners: dict[str, list[_Call]] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Inside this block the context is of a subclass that tells of every access."""
        cls: Any = type(self._ctx)

        def get(ctx: Context, name: str) -> Any:
            self._on_read(_ALIASES.get(name, name))
            return cls.__getattribute__(ctx, name)

        def put(ctx: Context, name: str, value: Any) -> None:
            self._on_assign(name)
            cls.__setattr__(ctx, name, value)

        members = {"__slots__": (), "__getattribute__": get, "__setattr__": put}
        object.__setattr__(self._ctx, "__class__", type(cls.__name__, (cls,), members))
        try:
            yield
        finally:
            object.__setattr__(self._ctx, "__class__", cls)

    def watched(self, step: Middleware, parents: tuple[Declaration, ...] = ()) -> Middleware:
        """The same middleware, with its accesses and its children's recorded."""
        declaration = declaration_of(step)
        path = (*parents, declaration)
        if declaration.children and not hasattr(step, "__wrapped__"):  # a user's wrapper must run
            step = with_children(step, [self.watched(c, path) for c in declaration.children])

        def watched(ctx: Context) -> Any:
            call = _Call(path)
            with self._running(call):
                result = step(ctx)
            return around_halves(result, partial(self._running, call))

        watched.declaration = declaration  # type: ignore[attr-defined]
        return watched

    @contextmanager
    def _running(self, call: _Call, has_yielded: bool = False) -> Iterator[None]:
        call.has_yielded = has_yielded
        self._compare()
        self._calls.append(call)
        self._look()
        try:
            yield
        finally:
            self._compare()
            self._calls.pop()
            self._look()

    def _on_read(self, name: str) -> None:
        if name in self._fields and self._calls:
            call = self._touch(name)
            if call not in self._assigners.get(name, ()):
                verb: Any = "reads after" if call.has_yielded else "reads"
                self.accesses.append(Access(call.path, verb, name))

    def _on_assign(self, name: str) -> None:
        self._assigners[name] = list(self._calls)
        if name in self._fields and self._calls:
            call = self._touch(name)
            call.assigned.add(name)
            self.accesses.append(Access(call.path, "assigns", name))

    def _touch(self, name: str) -> _Call:
        # Only touched fields are compared: storage that a field shares may be refilled by right.
        call = self._calls[-1]
        if name not in call.before:
            call.before[name] = self._contents(name)
        return call

    def _look(self) -> None:
        """The running call goes on, and may still hold what it read earlier."""
        for call in self._calls[-1:]:
            call.before, call.assigned = {name: self._contents(name) for name in call.before}, set()

    def _compare(self) -> None:
        for call in self._calls[-1:]:
            for name, before in call.before.items():
                after = self._contents(name)
                for leaf in {**before, **after}:
                    if before.get(leaf) == after.get(leaf):
                        continue
                    if name not in call.assigned:
                        had, has = leaf in before, leaf in after
                        verb: Any = "changes" if had and has else "adds" if has else "removes"
                        self.accesses.append(Access(call.path, verb, leaf))
                    elif leaf in after and leaf != name:
                        self.accesses.append(Access(call.path, "replaces", leaf))

    def _contents(self, name: str) -> Contents:
        contents: Contents = defaultdict(list)
        for leaf, mark in _marks(name, object.__getattribute__(self._ctx, name)):
            contents[leaf].append(mark)
        return dict(contents)


def _marks(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each leaf's name, with something that differs once it has changed. NaN equals NaN."""
    value = value.state_dict() if hasattr(type(value), "state_dict") else as_dict(value)
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _marks(f"{name}.{key}", item)
    elif isinstance(value, list | tuple | deque):
        for item in value:
            yield from _marks(name, item)
    elif isinstance(value, np.ndarray):
        yield name, (value.dtype, value.shape, value.tobytes())
    else:
        yield name, repr(value)
