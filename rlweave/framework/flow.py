"""Checks that each write reaches a reader: it is not late, not overwritten, and not used up."""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement

from rlweave.framework.context import Context, optional_fields, transient_fields
from rlweave.framework.declare import Middleware
from rlweave.framework.errors import WiringError
from rlweave.framework.timeline import Access, Scope, root, timeline

# The context holds one collection, in either of these. Its steps have been counted and cannot be
# had again, so it must be read whichever way an iteration goes.
_COLLECTED = ("trajectories", "episodes")
# Made only for another middleware to act on, so neither a test nor the Task's caller is its reader.
_INPUTS = (*_COLLECTED, "action", "train_data", "collect_kwargs", "train_kwargs")
_ESTIMATED_FROM = {"reward", "terminated", "truncated"}


def check_flow(steps: Sequence[Middleware], cls: type[Context]) -> None:
    accesses, fields = timeline(steps), transient_fields(cls)
    written = dict.fromkeys(root(name) for access in accesses for name in access.writes)
    for roots in dict.fromkeys(_COLLECTED if x in _COLLECTED else (x,) for x in written):
        if roots[0] in fields:
            is_optional, is_table = roots[0] in optional_fields(cls), bool(fields[roots[0]])
            for fault in _Field(accesses, roots, is_optional, is_table).faults():
                raise WiringError(fault)


def _overlap(one: str, other: str) -> bool:
    """Of two paths in a field, where "" is all of it."""
    return not (one and other) or f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")


def _choices(*scopes: Scope) -> int:
    """A user's tests may exclude each other, so a fault that needs two of them may never happen."""
    return len({scope for scope in scopes if scope.passes == "chosen"})


def _only_looks(access: Access) -> bool:
    step = access.step
    return step.declared and not (step.uses or step.children or {*step.writes} - {"metrics"})


class _Field:
    """The accesses to one transient field, and what is wrong with their order."""

    def __init__(
        self, accesses: list[Access], roots: tuple[str, ...], is_optional: bool, is_table: bool
    ) -> None:
        self.roots, self.is_optional, self.is_table = roots, is_optional, is_table
        self.is_collection, self.is_input = roots == _COLLECTED, roots[0] in _INPUTS
        self.accesses = [
            x for x in accesses if self.may_read(x) or self.paths((*x.writes, *x.clears))
        ]
        self.writers = [x for x in self.accesses if self.paths(x.writes)]
        self.users = [x for x in self.accesses if self.paths(x.reads) and x not in self.writers]

    def paths(self, names: Sequence[str]) -> list[str]:
        """What these names mean inside this field, where "" is all of it."""
        inside = [name.removesuffix(".*") for name in names if root(name) in self.roots]
        return [name.partition(".")[2] for name in inside]

    def may_read(self, access: Access, path: str = "") -> bool:
        if not access.step.declared or (access.is_test and not self.is_input):
            return True
        taken = self.paths(access.step.consumes) or [""]
        return bool(self.paths(access.reads)) and any(_overlap(path, each) for each in taken)

    def renews(self, access: Access) -> bool:
        """Whether it puts a new value in the field, and does not change the one that is there."""
        if self.is_table or (self.paths(access.reads) and not self.is_optional):
            return False
        return bool({"", "episode_id"} & {*self.paths((*access.writes, *access.clears))})

    def overwrites(self, access: Access, path: str) -> bool:
        if self.renews(access):
            return True
        is_plain = self.is_table and not self.paths(access.reads)  # as in setting a key
        return bool(path) and path in self.paths(
            access.writes if is_plain else access.step.replaces
        )

    def between(self, first: Access, last: Access | None) -> list[Access]:
        """What may run after `first`, and before `last` or else the iteration's end."""
        stop = None if last is None else self.accesses.index(last)
        span = self.accesses[self.accesses.index(first) + 1 : stop]
        return [x for x in span if not x.excludes(first) and not (last and x.excludes(last))]

    def reached(self, write: Access, path: str = "") -> list[Access]:
        """The accesses that may find what `write` left at `path`."""
        found: list[Access] = []
        overwriters: list[Access] = []
        for access in self.between(write, None):
            if not any(other.runs_with(write, access) for other in overwriters):
                found.append(access)
            if self.overwrites(access, path):
                overwriters.append(access)
        return found

    def readers(self, write: Access, path: str = "") -> list[Access]:
        """Those that use it. One that changes a batch only passes it on."""
        return [
            access
            for access in self.reached(write, path)
            if self.may_read(access, path) and (access not in self.writers or not self.is_input)
        ]

    def name(self, write: Access, path: str = "") -> str:
        field = next(root(name) for name in write.writes if root(name) in self.roots)
        return f"{field}.{path}" if path else field

    def faults(self) -> Iterator[str]:
        for write in self.writers:
            if not self.renews(write):
                for path in dict.fromkeys(self.paths(write.writes)):
                    yield from self.unread_change(write, path)
                    yield from self.change_after_estimate(write, path)
                    yield from self.lapsing_key(write, path)
            elif not self.users:  # whoever runs the Task may want just the last value
                continue
            elif self.is_collection:
                yield from self.lost_collection(write)
            elif not self.is_optional:
                yield from self.unread_value(write)
        yield from self.used_twice()

    def unread_value(self, write: Access) -> Iterator[str]:
        readers = [x for x in self.reached(write) if self.may_read(x)]
        users, who, what = self.users, write.step.name, self.name(write)
        if not readers:
            if others := [x for x in self.reached(write) if self.renews(x)]:
                yield (
                    f"{others[0].step.name} would replace the {what} of {who} before anything has "
                    f"read it; give each its own {users[0].step.name}, or leave one out"
                )
            elif self.is_input and not self.is_carried(write):
                yield self.too_late(write, "", users)
        for loop in write.loops:
            outside = [x for x in readers if loop not in x.scopes and x in users]
            if write.is_given and loop is write.scopes[-1]:
                outside = [x for x in outside if not _only_looks(x)]
            elif any(loop in x.scopes for x in readers) or self.is_carried(write):
                continue
            if outside:
                yield self.last_pass_only(write, loop, outside[0])

    def unread_change(self, write: Access, path: str) -> Iterator[str]:
        if self.readers(write, path) or self.is_carried(write):
            return
        who, what = write.step.name, self.name(write, path)
        others = [x for x in self.reached(write, path) if self.overwrites(x, path)]
        earlier = [x for x in self.users if write in self.reached(x) and self.may_read(x, path)]
        if earlier:
            yield self.too_late(write, path, earlier)
        elif self.is_optional:
            return
        elif others and self.users:
            yield (
                f"{others[0].step.name} would replace the {what} of {who} before anything has "
                f"used it; leave one of them out, or move {who} after {others[0].step.name}"
            )
        elif self.is_table and self.is_input and self.users:
            yield self.too_late(write, path, self.users)
        elif self.is_table and self.is_input and all(x.step.declared for x in self.accesses):
            yield (
                f"{who} sets {what}, which nothing reads, so it would have no effect; leave it "
                f"out, or follow it with a middleware that declares reads={self.roots[0]!r}"
            )

    def lapsing_key(self, write: Access, path: str) -> Iterator[str]:
        """Keywords are reset each iteration, so one that is set now and then does not stay set."""
        if not (self.is_table and self.is_input and path):
            return
        setters = [x for x in self.writers if path in self.paths(x.writes)]
        for reader in (x for x in self.readers(write, path) if x in self.users):
            skips = [scope for scope in write.scopes_beyond(reader) if scope.passes == "some"]
            if skips and not any(x.runs_with(reader) for x in setters):
                who, owner = write.step.name, skips[0].owner.name
                yield (
                    f"{who} sets {self.name(write, path)} only in the iterations in which {owner} "
                    f"runs it, and {reader.step.name} would go without it in the others; move it "
                    f"out of {owner}, or into when(…) if that is meant"
                )

    def change_after_estimate(self, write: Access, path: str) -> Iterator[str]:
        def estimates(access: Access) -> bool:
            return access is not write and "advantage" in self.paths(access.writes)

        if path in _ESTIMATED_FROM and "advantage" not in self.paths(write.writes):
            earlier = [x for x in self.writers if estimates(x) and write in self.reached(x)]
            if earlier and not any(map(estimates, self.reached(write, path))):
                yield self.too_late(write, path, earlier)

    def lost_collection(self, write: Access) -> Iterator[str]:
        reached, readers, who = self.reached(write), self.readers(write), write.step.name
        for other in filter(self.renews, reached):
            is_read = any(x in readers for x in self.between(write, other))
            if not is_read and _choices(*{*write.scopes} ^ {*other.scopes}) < 2:
                yield (
                    f"{other.step.name} would replace what {who} collected before anything has "
                    "read it; put data_pusher between them"
                )
        takers = [x for x in readers if not _only_looks(x)]
        for loop in write.loops:
            if outside := [x for x in takers if loop not in x.scopes and x in self.users]:
                yield self.last_pass_only(write, loop, outside[0])
            elif not any(loop in x.scopes for x in readers):
                yield (
                    f"each pass of {loop.owner.name} would replace what {who} collected before "
                    f"anything has read it; put data_pusher inside {loop.owner.name}"
                )
        skips = [[s for s in x.scopes_beyond(write) if s.passes == "some"] for x in takers]
        if skips and all(skips):
            reader, owner = takers[0].step.name, skips[0][0].owner.name
            yield (
                f"{who} collects more often than {owner} runs {reader}, so the other collections "
                f"would be lost; move {reader} out of {owner}, or {who} into it"
            )
        if not any(map(self.may_read, reached)):
            yield (
                f"nothing reads what {who} collects here, so it would be lost; follow it with "
                f"{self.users[0].step.name}"
            )

    def used_twice(self) -> Iterator[str]:
        consumers = [
            x
            for x in self.accesses
            if self.paths(x.reads) and self.paths(x.step.consumes) and x.step.body is None
        ]
        what = " or ".join(self.roots)
        for first, last in combinations_with_replacement(consumers, 2):
            shared = {*map(id, first.step.uses.values())} & {*map(id, last.step.uses.values())}
            if not (shared or first.step is last.step):
                continue
            span = self.accesses[self.accesses.index(first) : self.accesses.index(last) + 1]
            for loop in (loop for loop in first.loops if loop in last.scopes):
                around = [x for x in self.accesses if loop in x.scopes and x not in span]
                sources = [x for x in around if self.renews(x) or not x.step.declared]
                if not self.is_renewed(sources, first, last):
                    yield (
                        f"{first.step.name} would take the same {what} in several passes of "
                        f"{loop.owner.name}; move it out, or next to what writes them"
                    )
            if first is not last and not first.excludes(last):
                span = self.between(first, last)
                sources = [x for x in span if x in self.writers or not x.step.declared]
                if not self.is_renewed(sources, first, last):
                    yield (
                        f"{last.step.name} would take the same {what} a second time; leave it "
                        "out, or put it next to what writes them"
                    )

    def is_renewed(self, sources: list[Access], *consumers: Access) -> bool:
        if any(source.runs_with(*consumers) for source in sources):
            return True
        involved = [*sources, *consumers]
        shared = set.intersection(*({*x.scopes} for x in involved))
        return _choices(*(s for x in involved for s in x.scopes if s not in shared)) >= 2

    def is_carried(self, write: Access) -> bool:
        """Whether it feeds the next pass of a loop whose first pass is fed from before it."""
        return any(
            loop in reader.scopes and loop not in source.scopes
            for loop in write.loops
            for source in self.writers
            for reader in self.readers(source)
            if write in self.between(reader, None)
        )

    def too_late(self, write: Access, path: str, users: list[Access]) -> str:
        who, user = write.step.name, users[0].step.name
        return (
            f"{who} sets {self.name(write, path)} too late for {user}, so it would have no "
            f"effect; move it before {user}"
        )

    def last_pass_only(self, write: Access, loop: Scope, reader: Access) -> str:
        user, owner = reader.step.name, loop.owner.name
        return (
            f"{user} would get {self.name(write)} from only the last pass of {owner}; move it "
            f"inside {owner}"
        )
