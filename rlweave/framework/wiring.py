"""Checks, from the declarations alone, that each field is written before it is read."""

from collections.abc import Iterable, Sequence

from rlweave.framework.context import Context, field_names, transient_fields
from rlweave.framework.declare import Declaration, Middleware, declaration_of, walk
from rlweave.framework.errors import WiringError, suggest
from rlweave.framework.flow import check_flow
from rlweave.framework.timeline import alternatives, root

_ANYTHING = "*"  # what an undeclared middleware may write


def check_wiring(steps: Sequence[Middleware], ctx: Context, given: Iterable[str] = ()) -> None:
    """Raise a `WiringError` at an unmet read or a lost write. `given` fields hold values."""
    cls = type(ctx)
    fields = field_names(cls)
    for step in walk(steps):
        for name in alternatives((*step.reads, *step.reads_after, *step.writes, *step.consumes)):
            if name and (field := root(name)) not in fields:
                raise WiringError(
                    f"{step.name} declares {field!r}, which is no field of {cls.__name__}; "
                    f"{suggest(field, fields)}"
                )
    always = [name for name in fields if transient_fields(cls).get(name, True) is not None]
    _Checker(steps, cls).chain(steps, {f"{name}.*" for name in (*always, *given)})
    check_flow(steps, cls)


def _is_met(read: str, written: set[str]) -> bool:
    return _ANYTHING in written or any(
        name == write
        or write.startswith(f"{name}.")
        or (write.endswith(".*") and name.startswith(write[:-1]))
        for name in read.split("|")
        for write in written
    )


def _roots_read(step: Declaration) -> set[str]:
    return {*map(root, alternatives(step.reads))}


def _reads_after(step: Declaration) -> tuple[str, ...]:
    inner = _reads_after(declaration_of(step.children[0])) if step.wraps else ()
    return step.reads_after + inner


class _Checker:
    def __init__(self, steps: Sequence[Middleware], cls: type[Context]) -> None:
        self.unseen = list(walk(steps))
        self.usual_writers = cls.usual_writers

    def chain(self, steps: Iterable[Middleware], written: set[str]) -> set[str]:
        declarations = [declaration_of(step) for step in steps]
        for step in declarations:
            written = self.one(step, written)
        for step in declarations:
            for read in _reads_after(step):
                if not _is_met(read, written):
                    fix = self.fix(read, f"into the chain of {step.name}")
                    raise WiringError(
                        f"{step.name} reads {read.replace('|', ' or ')} after its yield, but "
                        f"nothing in its chain writes it; {fix}"
                    )
        return written

    def one(self, step: Declaration, written: set[str]) -> set[str]:
        self.unseen.pop(0)
        if not step.declared:
            return written | {_ANYTHING}
        for read in step.reads:
            if not _is_met(read, written):
                fix = self.fix(read, f"before {step.name}")
                raise WiringError(
                    f"{step.name} reads {read.replace('|', ' or ')}, which nothing before it "
                    f"writes; {fix}"
                )
        for target, sources in step.gives.items():
            parts = [write.partition(".") for write in written]
            leaves = [leaf for field, _, leaf in parts if leaf and field in sources.split("|")]
            written = written | {target, *(f"{target}.{leaf}" for leaf in leaves)}
        if step.exclusive:
            written = written.union(*[self.chain([child], written) for child in step.children])
        elif step.wraps:
            written = self.one(declaration_of(step.children[0]), written)
        else:
            written = self.chain(step.children, written)
        # Amending "trajectories or episodes" does not bring the absent one into being.
        absent = {field for field in _roots_read(step) if not _is_met(field, written)}
        return written | {w for w in step.writes if "." not in w or root(w) not in absent}

    def fix(self, read: str, place: str) -> str:
        leaf = read.partition(".")[2]
        for later in self.unseen:
            passed_on = leaf and any(write.endswith(f".{leaf}") for write in later.writes)
            # One that needs the field itself cannot be the first to write it.
            made = {write for write in later.writes if root(write) not in _roots_read(later)}
            if passed_on or _is_met(read, {*made, *later.gives}):
                return f"move {later.name} {place}"
        first = read.split("|")[0]
        usual = self.usual_writers.get(first)
        return f"add {usual}" if usual else f"add a middleware that declares writes={first!r}"
