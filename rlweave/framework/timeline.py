"""One iteration as a list of accesses to the context, worked out from the declarations."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rlweave.framework.declare import Declaration, Middleware, Passes, declaration_of, walk


@dataclass(frozen=True, eq=False)
class Scope:
    """The inside of a combinator, or one branch of an exclusive one."""

    owner: Declaration
    passes: Passes
    branch: int = 0

    @property
    def is_loop(self) -> bool:
        return self.passes in ("many", "until")


@dataclass(frozen=True, eq=False)
class Access:
    """A middleware's reads, and then its writes, at one point of an iteration."""

    step: Declaration
    scopes: tuple[Scope, ...]  # from the outermost
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    clears: tuple[str, ...] = ()  # what a combinator will write, as its children begin
    is_given: bool = False  # written for a combinator's children
    is_test: bool = False  # a user's test of the context, which declares nothing

    @property
    def loops(self) -> list[Scope]:
        return [scope for scope in self.scopes if scope.is_loop]

    def scopes_beyond(self, *others: "Access") -> list[Scope]:
        """Its scopes that hold none of the others."""
        return [s for s in self.scopes if not any(s in other.scopes for other in others)]

    def runs_with(self, *others: "Access") -> bool:
        """Whether it is sure to run where the others do."""
        return all(scope.is_loop or scope.passes == "one" for scope in self.scopes_beyond(*others))

    def excludes(self, other: "Access") -> bool:
        pairs = zip(self.scopes, other.scopes, strict=False)
        return any(a.owner is b.owner and a.branch != b.branch for a, b in pairs)


def root(name: str) -> str:
    return name.partition(".")[0]


def alternatives(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(choice for name in names for choice in name.split("|"))


def timeline(steps: Sequence[Middleware], scopes: tuple[Scope, ...] = ()) -> list[Access]:
    """The accesses of a chain in running order: first halves, and then second halves in reverse."""
    firsts = [access for step in steps for access in _first_half(step, scopes)]
    return firsts + [access for step in reversed(steps) for access in _second_half(step, scopes)]


def _first_half(step: Middleware, scopes: tuple[Scope, ...]) -> Iterator[Access]:
    own = declaration_of(step)
    reads = alternatives(own.reads)
    if own.body is None:
        yield Access(own, scopes, reads, own.writes)
        return
    # Its body may touch a field before or after its children do, so theirs are the ones to check.
    inner = {root(x) for d in walk(own.children) for x in alternatives((*d.reads, *d.writes))}
    writes = tuple(name for name in own.writes if root(name) not in inner)
    yield Access(own, scopes, reads, clears=writes)
    if own.wraps:
        yield from _first_half(own.children[0], scopes)
    else:
        branches = [[child] for child in own.children] if own.exclusive else [own.children]
        for place, children in enumerate(branches):
            inside = (*scopes, Scope(own, "chosen" if own.exclusive else own.passes, place))
            yield Access(own, inside, is_test=own.passes == "chosen")
            yield Access(own, inside, writes=tuple(own.gives), is_given=True)
            yield from timeline(children, inside)
            yield Access(own, inside, is_test=own.passes in ("until", "chosen"))
    rewritten = tuple(root(name) for name in own.writes if root(name) in inner)
    yield Access(own, scopes, (*reads, *rewritten) if own.passes == "chosen" else (), writes)


def _second_half(step: Middleware, scopes: tuple[Scope, ...]) -> Iterator[Access]:
    own = declaration_of(step)
    if own.wraps:
        yield from _second_half(own.children[0], scopes)
    functions = own.body or step, type(step).__call__
    if any(map(inspect.isgeneratorfunction, functions)):
        yield Access(own, scopes, alternatives((*own.reads, *own.reads_after)))
    elif own.reads_after:
        yield Access(own, scopes, alternatives(own.reads_after))
