"""Adds to a pipeline what keeps its copies in step, however their data differ."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from rlweave.cluster.group import Group
from rlweave.framework import Middleware, WiringError, chain
from rlweave.framework.batch import as_arrays, as_batch
from rlweave.framework.declare import Declaration, declaration_of, walk, with_children
from rlweave.middleware.learners.parts import trained_by
from rlweave.middleware.learners.shared import Counters
from rlweave.policies import Learner

_DONE = -1  # in place of a trainer's number: this process has left the loop


def in_step(
    steps: Iterable[Middleware], group: Group, counters: Counters, learners: Sequence[Learner[Any]]
) -> list[Middleware]:
    turns = _Turns(group, learners)

    def share_counters(ctx: Any) -> None:
        counters.share(ctx)

    def rewritten(step: Middleware) -> list[Middleware]:
        own, inside = declaration_of(step), list(walk([step]))
        if trained_by(own):
            return [turns.gated(step)]
        if _evaluates(own):
            return [_by_leader(step, group)]
        if not any(trained_by(each) or _evaluates(each) for each in inside):
            collects = any("env_step" in each.writes for each in inside)
            return [step, share_counters] if collects else [step]
        if hasattr(step, "__wrapped__"):  # a user's wrapper cannot be rebuilt around others
            return [step]
        parts = [rewritten(child) for child in own.children]
        if own.exclusive or own.wraps:  # it finds its children by their places
            parts = [part if len(part) == 1 else [chain(*part)] for part in parts]
        step = with_children(step, itertools.chain(*parts))
        is_innermost = _loops_updates(own) and not any(map(_loops_updates, inside[1:]))
        return [step, turns.catch_up] if is_innermost else [step]

    return [each for step in steps for each in rewritten(step)]


def _evaluates(step: Declaration) -> bool:
    return "eval_value" in step.writes


def _loops_updates(step: Declaration) -> bool:
    return step.passes in ("many", "until") and any(map(trained_by, walk(step.children)))


def _by_leader(step: Middleware, group: Group) -> Middleware:
    @functools.wraps(step)
    def evaluator(ctx: Any) -> Any:
        result = step(ctx) if group.is_leader else None
        output = None if ctx.eval_output is None else as_arrays(ctx.eval_output)
        own = ctx.eval_value, ctx.best_eval_value, output
        ctx.eval_value, ctx.best_eval_value, output = group.taken_from(0, "an evaluation", own)
        if not group.is_leader:
            ctx.eval_output = None if output is None else as_batch(output)
        return result

    return evaluator


class _Turns:
    """Every process takes part in every update, or none does.

    While one's buffer is not ready, none trains. One that has used up its rows before the others
    goes through their remaining updates on a borrowed batch, with no share in the gradient.
    """

    def __init__(self, group: Group, learners: Sequence[Learner[Any]]) -> None:
        self._group, self._learners = group, learners
        self._trainers: list[Middleware] = []

    def gated(self, step: Middleware) -> Middleware:
        number = len(self._trainers)
        self._trainers.append(step)

        @functools.wraps(step)
        def trainer(ctx: Any) -> Any:
            self._agree(ctx, number)
            return step(ctx)

        return trainer

    def catch_up(self, ctx: Any) -> None:
        own = ctx.train_data, ctx.train_kwargs
        try:
            self._set_idle(True)
            while (number := self._agree(ctx, _DONE)) != _DONE:
                chain(self._trainers[number])(ctx)
        finally:
            self._set_idle(False)
            ctx.train_data, ctx.train_kwargs = own

    def _set_idle(self, is_idle: bool) -> None:
        for learner in self._learners:
            learner.peers.is_idle = is_idle

    def _agree(self, ctx: Any, number: int) -> int:
        """The trainer that is to run. Its `train_data` is `None` in all processes or in none."""
        numbers, has_data = self._group.exchange("an update", number, ctx.train_data is not None).T
        is_busy = numbers != _DONE
        if not is_busy.any():
            return _DONE
        first = int(is_busy.argmax())
        if (numbers[is_busy] != numbers[first]).any():
            raise WiringError(
                "the learners have reached different trainers; give all the same turns"
            )
        if not has_data[is_busy].all():
            ctx.train_data = None
        elif not is_busy.all():
            is_lender = self._group.rank == first
            lent = (as_arrays(ctx.train_data), ctx.train_kwargs) if is_lender else None
            batch: Any = self._group.taken_from(first, "a loan of rows", lent)
            if number == _DONE:
                ctx.train_data, ctx.train_kwargs = as_batch(batch[0]), batch[1]
        return int(numbers[first])
