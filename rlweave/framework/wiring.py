"""Checks, from the declarations alone, that each field is written before it is read."""

from collections.abc import Iterable, Sequence

from rlweave.framework.context import Context, field_names, transient_fields
from rlweave.framework.declare import Declaration, Middleware, declaration_of, walk
from rlweave.framework.errors import WiringError, suggest

_ANYTHING = "*"  # what an undeclared middleware may write


def check_wiring(steps: Sequence[Middleware], ctx: Context, given: Iterable[str] = ()) -> None:
    """Raise a `WiringError` at the first unmet read. `given` fields hold a value already."""
    cls = type(ctx)
    fields = field_names(cls)
    for step in walk(steps):
        for name in "|".join((*step.reads, *step.reads_after, *step.writes)).split("|"):
            root = name.partition(".")[0]
            if name and root not in fields:
                raise WiringError(
                    f"{step.name} declares {root!r}, which is no field of {cls.__name__}; "
                    f"{suggest(root, fields)}"
                )
    always = [name for name in fields if transient_fields(cls).get(name, True) is not None]
    _Checker(steps, cls).chain(steps, {f"{name}.*" for name in (*always, *given)})


def _is_met(read: str, written: set[str]) -> bool:
    return _ANYTHING in written or any(
        name == write
        or write.startswith(f"{name}.")
        or (write.endswith(".*") and name.startswith(write[:-1]))
        for name in read.split("|")
        for write in written
    )


class _Checker:
    def __init__(self, steps: Sequence[Middleware], cls: type[Context]) -> None:
        self.unseen = list(walk(steps))
        self.usual_writers = cls.usual_writers

    def chain(self, steps: Iterable[Middleware], written: set[str]) -> set[str]:
        declarations = [declaration_of(step) for step in steps]
        for step in declarations:
            written = self.one(step, written)
        for step in declarations:
            for read in step.reads_after:
                if not _is_met(read, written):
                    raise WiringError(
                        f"{step.name} reads {read} after its yield, but nothing in its chain "
                        f"writes it; {self.mend(read, step)}"
                    )
        return written

    def one(self, step: Declaration, written: set[str]) -> set[str]:
        self.unseen.pop(0)
        if not step.declared:
            return written | {_ANYTHING}
        for read in step.reads:
            if not _is_met(read, written):
                raise WiringError(
                    f"{step.name} reads {read.replace('|', ' or ')}, which nothing before it "
                    f"writes; {self.mend(read, step)}"
                )
        for target, sources in step.gives.items():
            parts = [write.partition(".") for write in written]
            leaves = [leaf for root, _, leaf in parts if leaf and root in sources.split("|")]
            written = written | {target, *(f"{target}.{leaf}" for leaf in leaves)}
        if step.exclusive:
            written = written.union(*[self.chain([child], written) for child in step.children])
        else:
            written = self.chain(step.children, written)
        return written | set(step.writes)

    def mend(self, read: str, reader: Declaration) -> str:
        leaf = read.partition(".")[2]
        for later in self.unseen:
            passed_on = leaf and any(write.endswith(f".{leaf}") for write in later.writes)
            if passed_on or _is_met(read, {*later.writes, *later.gives}):
                return f"move {later.name} before {reader.name}"
        usual = self.usual_writers.get(read.split("|")[0])
        return f"add {usual}" if usual else f"add a middleware that declares writes={read!r}"
