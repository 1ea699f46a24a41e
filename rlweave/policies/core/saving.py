"""A learner's `state_dict`, and its weights: the part that snapshots hold and policies exchange."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from rlweave.framework.errors import StateError
from rlweave.policies.core import format1, format2
from rlweave.policies.core.extra_state import OUTLINE, load_state, saved_state
from rlweave.policies.core.meaning import as_entries, facts_of, is_fact, match, stored_facts, undoer
from rlweave.policies.core.optimizer import Optimizer
from rlweave.policies.core.structure import is_extra


def install(learner: Any) -> None:
    """Hooks, unlike overridden methods, run too when the learner is a part of another module."""
    learner.register_state_dict_pre_hook(_before_saving)
    learner.register_state_dict_post_hook(_after_saving)
    learner.register_load_state_dict_pre_hook(_before_loading)
    learner.register_load_state_dict_post_hook(_after_loading)


def _before_saving(learner: Any, *_: Any) -> None:
    learner._structure.rescan()


def _after_saving(learner: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state.update(as_entries(facts_of(learner), prefix))
    for name, held in learner._structure.held.items():
        state.update(saved_state(prefix + name, held))


def _learners(learner: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, learner
    for name, inner in learner._structure.learners.items():
        yield from _learners(inner, f"{prefix}{name}.")


def _match_all(learner: Any, state: Any, prefix: str, *, is_whole: bool) -> None:
    for path, each in _learners(learner, prefix):
        facts = stored_facts(state, path)
        keys = {key.removeprefix(path) for key in state if key.startswith(path)}
        facts = facts or (format1.readings_then(each) if is_whole else {})
        match(each, facts, keys if is_whole else None)


def _before_loading(
    learner: Any, state: dict[str, Tensor], prefix: str, _: Any, __: Any, missing: Any, *rest: Any
) -> None:
    _before_saving(learner)
    format2.upgraded(state)
    has_progress = f"{prefix}progress.{OUTLINE}" in state
    has_facts = bool(stored_facts(state, prefix))
    _match_all(learner, state, prefix, is_whole=has_progress or f"{prefix}masked" in state)
    for key in as_entries({}, prefix):
        state.pop(key, None)
    learner._structure.loading = loading = []
    learner._structure.load_errors = rest[-1]  # torch adds its own as it goes
    for name, held in learner._structure.held.items():
        path, is_ours = prefix + name, isinstance(held, Optimizer)
        if is_ours and not has_facts:
            format1.upgrade_optimizer(state, path, held)
        keys = [k for k in state if k.startswith(f"{path}.") and k != f"{path}.step"]
        flat = {key: state.pop(key) for key in keys} if f"{path}.{OUTLINE}" in state else {}
        if flat or (is_ours and has_progress):
            loading.append((path, held, flat))
        elif has_facts and has_progress:
            missing.append(f"{path}.{OUTLINE}")


def _after_loading(learner: Any, _: Any) -> None:
    learner._structure.refresh(is_loading=True)  # `assign=True` has replaced the parameters
    if learner._structure.load_errors:  # torch is about to name the weights that do not fit
        learner._structure.loading.clear()
    while learner._structure.loading:
        load_state(*learner._structure.loading.pop(0))


def weights_of(learner: Any) -> dict[str, Tensor]:
    state = learner.state_dict()
    left_out = tuple(
        f"{path}{name}." for path, each in _learners(learner) for name in each._structure.held
    )
    return {key: x for key, x in state.items() if not key.startswith(left_out)}


def load_weights(learner: Any, given: dict[str, Tensor]) -> None:
    learner._structure.refresh()
    given = format2.upgraded(dict(given))
    undoers = [undoer(each) for _, each in _learners(learner)]
    _match_all(learner, given, "", is_whole=True)
    own = weights_of(learner)
    for key in sorted(key for key in own.keys() | given.keys() if not is_fact(key)):
        shapes = [
            list(getattr(x[key], "shape", ())) if key in x else "absent" for x in (given, own)
        ]
        if shapes[0] != shapes[1] and not (is_extra(key) and "absent" in shapes):
            for undo in undoers:
                undo()
            raise StateError(
                f"{key} is {shapes[0]} in the weights and {shapes[1]} in this policy; "
                "build it with the same spaces, options and networks"
            )
    learner.load_state_dict(given, strict=False)
