"""Checks, from the declarations alone, that each field is written before it is read."""

from collections.abc import Iterable, Sequence

from rlweave.framework.context import Context, field_names, transient_fields
from rlweave.framework.declare import Declaration, Middleware, declaration_of, walk
from rlweave.framework.errors import WiringError, suggest

_ANYTHING = "*"  # what an undeclared middleware may write
_COLLECTED = frozenset({"trajectories", "episodes"})


def check_wiring(steps: Sequence[Middleware], ctx: Context, given: Iterable[str] = ()) -> None:
    """Raise a `WiringError` at the first unmet read. `given` fields hold a value already."""
    cls = type(ctx)
    fields = field_names(cls)
    for step in walk(steps):
        for name in "|".join((*step.reads, *step.reads_after, *step.writes)).split("|"):
            root = _root(name)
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


def _root(name: str) -> str:
    return name.partition(".")[0]


def _roots_read(step: Declaration) -> set[str]:
    return {_root(name) for read in step.reads for name in read.split("|")}


def _reads_after(step: Declaration) -> tuple[str, ...]:
    inner = _reads_after(declaration_of(step.children[0])) if step.wraps else ()
    return step.reads_after + inner


def _writes_leaf(step: Declaration, leaf: str) -> bool:
    return any(f"{field}.{leaf}" in step.writes for field in _COLLECTED)


def _collects(step: Declaration) -> bool:
    return _writes_leaf(step, "episode_id")


def _may_read_collection(step: Declaration) -> bool:
    return not step.declared or bool(_roots_read(step) & _COLLECTED)


def _require_collections_read(chain: Sequence[Declaration]) -> None:
    """The context holds one collection, so a second collector replaces the first one's."""
    unread = None
    for step in chain:
        if unread and _collects(step):
            raise WiringError(
                f"{step.name} would replace what {unread.name} collected before anything has "
                "read it; put data_pusher between them"
            )
        if _collects(step):
            unread = step
        elif any(map(_may_read_collection, (step, *walk(step.children)))):
            unread = None


class _Checker:
    def __init__(self, steps: Sequence[Middleware], cls: type[Context]) -> None:
        self.unseen = list(walk(steps))
        self.usual_writers = cls.usual_writers

    def chain(self, steps: Iterable[Middleware], written: set[str]) -> set[str]:
        declarations = [declaration_of(step) for step in steps]
        _require_collections_read(declarations)
        since: list[Declaration] = []  # the steps since the last collector
        for step in declarations:
            self.require_reward_in_time(step, since)
            since = [] if _collects(step) else [*since, step]
            written = self.one(step, written)
        for step in declarations:
            for read in _reads_after(step):
                if not _is_met(read, written):
                    mend = self.mend(read, f"into the chain of {step.name}")
                    raise WiringError(
                        f"{step.name} reads {read.replace('|', ' or ')} after its yield, but "
                        f"nothing in its chain writes it; {mend}"
                    )
        return written

    def one(self, step: Declaration, written: set[str]) -> set[str]:
        self.unseen.pop(0)
        if not step.declared:
            return written | {_ANYTHING}
        for read in step.reads:
            if not _is_met(read, written):
                mend = self.mend(read, f"before {step.name}")
                raise WiringError(
                    f"{step.name} reads {read.replace('|', ' or ')}, which nothing before it "
                    f"writes; {mend}"
                )
        for target, sources in step.gives.items():
            parts = [write.partition(".") for write in written]
            leaves = [leaf for root, _, leaf in parts if leaf and root in sources.split("|")]
            written = written | {target, *(f"{target}.{leaf}" for leaf in leaves)}
        if step.exclusive:
            written = written.union(*[self.chain([child], written) for child in step.children])
        elif step.wraps:
            written = self.one(declaration_of(step.children[0]), written)
        else:
            written = self.chain(step.children, written)
        # Amending "trajectories or episodes" does not bring the absent one into being.
        absent = {root for root in _roots_read(step) if not _is_met(root, written)}
        return written | {w for w in step.writes if "." not in w or _root(w) not in absent}

    def require_reward_in_time(self, step: Declaration, since: list[Declaration]) -> None:
        """Rewards that change after their last use would change nothing."""
        if _collects(step) or not _writes_leaf(step, "reward"):
            return
        later = self.unseen[1:]
        for other in since:
            if _writes_leaf(other, "advantage"):
                is_late = not any(_writes_leaf(each, "advantage") for each in later)
            else:
                is_late = other.name == "data_pusher" and not any(map(_may_read_collection, later))
            if is_late:
                raise WiringError(
                    f"{step.name} changes rewards after {other.name} has used them; move it "
                    f"before {other.name}"
                )

    def mend(self, read: str, place: str) -> str:
        leaf = read.partition(".")[2]
        for later in self.unseen:
            passed_on = leaf and any(write.endswith(f".{leaf}") for write in later.writes)
            # One that needs the field itself cannot be the first to write it.
            made = {write for write in later.writes if _root(write) not in _roots_read(later)}
            if passed_on or _is_met(read, {*made, *later.gives}):
                return f"move {later.name} {place}"
        first = read.split("|")[0]
        usual = self.usual_writers.get(first)
        return f"add {usual}" if usual else f"add a middleware that declares writes={first!r}"
