"""Declarations: what a middleware reads, writes and uses, attached to an ordinary callable."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, TypeVar

from rlweave.framework.dispatch import Chain, Middleware
from rlweave.framework.errors import WiringError
from rlweave.framework.options import check

Names: TypeAlias = str | Iterable[str]
Body: TypeAlias = Callable[[Any, Chain], Any]
Passes: TypeAlias = Literal["one", "many", "until", "some", "chosen"]
M = TypeVar("M", bound=Middleware)


@dataclass(frozen=True)
class Declaration:
    name: str
    detail: str = ""
    reads: tuple[str, ...] = ()
    reads_after: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    consumes: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()
    uses: Mapping[str, Any] = field(default_factory=dict)
    on_finish: Callable[[Any], None] | None = None
    during: Callable[[Any], AbstractContextManager[Any]] | None = None
    declared: bool = True
    may_edit: bool = True  # a policy's layers, hooks or attributes
    # The rest describes a combinator.
    body: Body | None = None
    children: tuple[Middleware, ...] = ()
    gives: Mapping[str, str] = field(default_factory=dict)
    exclusive: bool = False
    passes: Passes = "one"
    wraps: bool = False  # its one child's second half belongs to the chain around it


def middleware(
    *,
    reads: Names = (),
    writes: Names = (),
    reads_after: Names = (),
    consumes: Names = (),
    replaces: Names = (),
    uses: Mapping[str, Any] | None = None,
    on_finish: Callable[[Any], None] | None = None,
    during: Callable[[Any], AbstractContextManager[Any]] | None = None,
    name: str | None = None,
    detail: str = "",
    may_edit: bool = True,
) -> Callable[[M], M]:
    """Declare a middleware, for the wiring check, `describe()` and checkpoints.

    Args:
        reads: Context fields that must be written before it. `"trajectories.advantage"` names a
            leaf, and `"trajectories|episodes"` accepts either field.
        writes: Fields or leaves that it may assign. `"train_data.*"` stands for any leaf.
        reads_after: What a generator reads after its `yield`.
        consumes: Of its reads, the fields or leaves that it stores or counts, and so must not be
            given twice. It is taken to read no other leaf of those fields.
        replaces: Of its writes, the leaves whose old values it ignores.
        uses: Its stateful objects, by name. The Task saves those that have `state_dict` and
            closes those that have `close`.
        on_finish: Called with the context when a run ends without an exception. It must not
            change anything that training depends on.
        during: Given the context, returns a context manager that is held for each run.
        name: Its name in messages; by default the function's.
        detail: A few words that `describe()` shows beside the name.
        may_edit: False promises that it changes no policy's layers, hooks or attributes, so that
            a loop around it need not look for such edits after each pass.
    """
    if not isinstance(uses, Mapping | None):
        raise WiringError('uses takes names and objects, such as uses={"buffer": buffer}')
    for key, used in (uses or {}).items():
        if hasattr(type(used), "state_dict") and not hasattr(type(used), "load_state_dict"):
            raise WiringError(
                f"{key!r} would be saved but could not be resumed; give it load_state_dict"
            )

    def declare(function: Any) -> Any:
        declaration = Declaration(
            name=name or declaration_of(function).name,
            detail=detail,
            reads=_names(reads),
            reads_after=_names(reads_after),
            writes=_names(writes),
            consumes=_names(consumes),
            replaces=_names(replaces),
            uses={key: used for key, used in (uses or {}).items() if used is not None},
            on_finish=on_finish,
            during=during,
            may_edit=may_edit,
        )
        inner = declaration_of(function)
        if inner.declared:  # keep what it has already declared, as a child
            return _assemble(replace(declaration, body=_delegate, children=(function,), wraps=True))
        if not inspect.isfunction(function):  # a bound method takes no attributes
            function = functools.partial(function)
        function.declaration = declaration
        return function

    return declare


def combinator(
    *children: Middleware,
    gives: Mapping[str, str] | None = None,
    exclusive: bool = False,
    passes: Passes = "chosen",
    **declared: Any,
) -> Callable[[Body], Middleware]:
    """Make a middleware from `body(ctx, run)`, where `run(ctx)` runs `children` as a chain.

    The Task sees the children: it checks, describes, profiles and saves them.

    Args:
        gives: Fields that the body sets for its children, each with the field whose leaves it
            passes on.
        exclusive: The body runs only one of `run.steps` a call.
        passes: How often a call runs the children: "one" time, "many" times, "until" a test
            holds, in "some" calls whatever the data, or as "chosen" by a test.
        declared: As for `middleware`. `writes` holds once the children have run.
    """
    require_callables(children)
    check("passes", passes, Passes)

    def declare(body: Any) -> Middleware:
        own = declaration_of(middleware(**declared)(functools.partial(body)))
        own = replace(own, body=body, children=children, gives=gives or {})
        return _assemble(replace(own, exclusive=exclusive, passes=passes))

    return declare


def run_children(ctx: Any, run: Chain) -> None:
    run(ctx)


def _delegate(ctx: Any, run: Chain) -> Any:
    return run.steps[0](ctx)


def _assemble(declaration: Declaration) -> Middleware:
    body, run = declaration.body, Chain(declaration.children, _unedited(declaration.children))
    assert body is not None

    def combined(ctx: Any) -> Any:
        return body(ctx, run)

    combined.__name__ = combined.__qualname__ = declaration.name
    combined.declaration = declaration  # type: ignore[attr-defined]
    return combined


def _unedited(steps: Iterable[Middleware]) -> list[Any]:
    declarations = list(walk(steps))
    if any(each.may_edit for each in declarations):
        return []
    used = {id(x): x for each in declarations for x in each.uses.values()}
    return [x for x in used.values() if hasattr(type(x), "begin_stretch")]


def with_children(step: Middleware, children: Iterable[Middleware]) -> Middleware:
    """The same combinator, with the same state, around other children."""
    return _assemble(replace(declaration_of(step), children=tuple(children)))


def declaration_of(step: Any) -> Declaration:
    declaration = getattr(step, "declaration", None)
    if isinstance(declaration, Declaration):
        return declaration
    function = step.func if isinstance(step, functools.partial) else step
    return Declaration(getattr(function, "__name__", type(function).__name__), declared=False)


def walk(steps: Iterable[Middleware]) -> Iterator[Declaration]:
    """Every declaration in a pipeline, parents before their children."""
    for step in steps:
        declaration = declaration_of(step)
        yield declaration
        yield from walk(declaration.children)


def require_callables(steps: Iterable[Any]) -> None:
    for step in steps:
        if not callable(step):
            raise WiringError(
                f"a middleware is a callable that takes the context, not a {type(step).__name__}"
            )
        if not inspect.isfunction(step):
            continue
        name, signature = step.__name__, inspect.signature(step, follow_wrapped=False)
        if inspect.iscoroutinefunction(step) or inspect.isasyncgenfunction(step):
            raise WiringError(f"{name} is async, so it would never run; make it a plain function")
        if signature.return_annotation == Middleware:
            raise WiringError(f"{name} is a factory; call it: {name}(…)")
        try:
            signature.bind(None)
        except TypeError:
            raise WiringError(
                f"{name} must take the context alone; if it is a factory, call it: {name}(…)"
            ) from None


def _names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
