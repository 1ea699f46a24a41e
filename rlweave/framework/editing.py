"""Finds a middleware in a pipeline by its name, and rebuilds the pipeline around a change."""

from collections.abc import Callable, Iterator, Sequence

from rlweave.framework.declare import Middleware, declaration_of, with_children
from rlweave.framework.describe import label
from rlweave.framework.errors import WiringError, suggest

Change = Callable[[Middleware], Sequence[Middleware]]  # what takes a middleware's place
_Place = tuple[int, ...]  # an index for each level of combinators


def edited(steps: Sequence[Middleware], name: str, change: Change) -> tuple[Middleware, ...]:
    return _rebuilt(steps, _find(steps, name), change)


def _places(steps: Sequence[Middleware], above: _Place = ()) -> Iterator[tuple[_Place, Middleware]]:
    for k, step in enumerate(steps):
        yield (*above, k), step
        yield from _places(declaration_of(step).children, (*above, k))


def _find(steps: Sequence[Middleware], name: str) -> _Place:
    if not isinstance(name, str):
        raise WiringError(f"give a middleware's name as describe() prints it, not {name!r}")
    wanted, mark, number = name.rpartition("#") if name.rpartition("#")[2].isdigit() else ("",) * 3
    wanted = wanted if mark else name
    known = {place: declaration_of(step) for place, step in _places(steps)}
    found = [place for place, step in known.items() if wanted in (step.name, label(step))]
    # A middleware that was declared twice is one, though it has a line for each time.
    found = [x for x in found if not (x[:-1] in found and known[x[:-1]].wraps)]
    if not found:
        names = dict.fromkeys(step.name for step in known.values())
        raise WiringError(f"the pipeline has no {wanted!r}; {suggest(wanted, names)}")
    if not (0 < int(number) <= len(found) if mark else len(found) == 1):
        each = ", ".join(f"'{wanted}#{k}' for {label(known[x])}" for k, x in enumerate(found, 1))
        raise WiringError(f"the pipeline has {len(found)} of {wanted!r}; give {each}")
    return found[int(number or 1) - 1]


def _rebuilt(steps: Sequence[Middleware], place: _Place, change: Change) -> tuple[Middleware, ...]:
    k, *rest = place
    if not rest:
        return (*steps[:k], *change(steps[k]), *steps[k + 1 :])
    own = declaration_of(steps[k])
    children = _rebuilt(own.children, tuple(rest), change)
    if hasattr(steps[k], "__wrapped__"):  # it would be rebuilt without the code around it
        raise WiringError(f"{own.name} is inside a wrapper function; replace all of it")
    if own.wraps and len(children) != 1:  # its neighbours are those of the one around it
        inner = own.children[0]
        return (*steps[:k], *(steps[k] if x is inner else x for x in children), *steps[k + 1 :])
    if own.exclusive and len(children) != len(own.children):
        raise WiringError(f"{own.name} has a fixed number of parts; edit inside one, or replace it")
    if not children:
        raise WiringError(f"that would leave {own.name} empty; remove {own.name!r} instead")
    return (*steps[:k], with_children(steps[k], children), *steps[k + 1 :])
