"""The contexts: the typed fields through which middleware talk to each other."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import numpy as np

from rlweave.framework.errors import WiringError, suggest
from rlweave.framework.metrics import Metrics
from rlweave.framework.tree import is_arrays


def transient(factory: Callable[[], Any] | None = None, *, optional: bool = False) -> Any:
    """A context field that is reset every iteration, to `None` or to `factory()`.

    Any other field is kept, and saved in checkpoints. An `optional` one is a by-product, which
    the wiring check lets a middleware replace before anything has read it.
    """
    metadata = {"transient": True, "optional": optional}
    if factory is None:
        return field(default=None, metadata=metadata)
    return field(default_factory=factory, metadata=metadata)


def _set_known_field(ctx: "Context", name: str, value: Any) -> None:
    known = ctx.__dataclass_fields__
    if name not in known and not hasattr(type(ctx), name):
        raise AttributeError(f"{type(ctx).__name__} has no field {name!r}; {suggest(name, known)}")
    object.__setattr__(ctx, name, value)


@dataclass(slots=True)
class Context:
    """Subclass with `@dataclass(slots=True)` to add fields."""

    iteration: int = 0  # finished iterations
    metrics: Metrics = field(default_factory=Metrics)  # kept until the logger drains it
    _stopping: bool = field(default=False, init=False, repr=False)
    _deferred: list[Callable[[Any], None]] = field(default_factory=list, init=False, repr=False)
    _padding: Any = field(default=None, init=False, repr=False)  # from `epochs`, for `trainer`
    _env: Any = field(default=None, init=False, repr=False)  # the manager that last collected
    _limits: dict[str, int] = field(default_factory=dict, init=False, repr=False)  # of `Task.run`

    # What the wiring check tells a user to add when a field is missing.
    usual_writers: ClassVar[Mapping[str, str]] = {}
    # Fields of a subclass that the checkpointer also writes into each policy's file.
    saved_with_policy: ClassVar[tuple[str, ...]] = ()

    def stop(self) -> None:
        """End the run after this iteration."""
        self._stopping = True

    @property
    def is_stopping(self) -> bool:
        """Whether `stop` has been called. It stays true until the next `run`."""
        return self._stopping

    @property
    def data_device(self) -> Any:
        """Where collected data stay, if they come from a tensor simulator; if not, `None`."""
        return self._env and self._env.device

    def defer(self, action: Callable[[Any], None]) -> None:
        """Ask the Task to call `action(task)` after this iteration, when its state is whole."""
        self._deferred.append(action)

    def reset(self) -> None:
        """Reset the transient fields, as the Task does between iterations."""
        self.metrics.settle()
        for name, factory in transient_fields(type(self)).items():
            setattr(self, name, factory and factory())

    def __init_subclass__(cls) -> None:
        # A subclass without slots would accept misspelt fields, so it gets a slower guard.
        # `dataclass(slots=True)` builds the class a second time, with slots.
        if "__slots__" not in vars(cls) and "__setattr__" not in vars(cls):
            cls.__setattr__ = _set_known_field  # type: ignore[method-assign,assignment]
        elif vars(cls).get("__setattr__") is _set_known_field:
            del cls.__setattr__


@dataclass(slots=True)
class _LearningContext(Context):
    train_iter: int = 0  # gradient updates
    best_eval_value: float = float("-inf")
    train_data: Any = transient()  # the Batch to learn from
    train_output: Any = transient(optional=True)  # the Batch that the last `learn` returned
    train_kwargs: dict[str, Any] = transient(dict)  # keywords for `learn`
    eval_value: float | None = transient(optional=True)  # this iteration's evaluation's mean return
    eval_output: Any = transient(optional=True)  # a Batch of its `returns` and `lengths`
    best_policy: Any = transient(optional=True)  # a snapshot, if that evaluation was the best


@dataclass(slots=True)
class OfflineRLContext(_LearningContext):
    """For learning from stored data."""

    usual_writers: ClassVar[Mapping[str, str]] = {
        "train_data": "data_fetcher",
        "train_output": "trainer",
        "train_output.priority": "trainer",
        "eval_value": "evaluator",
        "eval_output": "evaluator",
    }


@dataclass(slots=True)
class OnlineRLContext(_LearningContext):
    """For learning while acting."""

    env_step: int = 0  # real transitions, over all environments
    env_episode: int = 0  # finished episodes
    obs: Any = transient(optional=True)  # [env]: a tensor, or a Batch for Dict and Tuple spaces
    action: Any = transient()  # [env], in the environment's own units
    inference_output: Any = transient(optional=True)  # a Batch of what else the policy computed
    trajectories: Any = transient()  # a Batch [time, env], good until the next collection
    episodes: Any = transient()  # a list with one Batch [time] for each whole episode
    collect_kwargs: dict[str, Any] = transient(dict)  # keywords for the policy's `collect`
    _: KW_ONLY
    env_parameters: dict[str, Any] = transient(dict)  # attributes for the collector's environments

    usual_writers: ClassVar[Mapping[str, str]] = {
        **OfflineRLContext.usual_writers,
        "obs": "inferencer",
        "action": "inferencer",
        "inference_output": "inferencer",
        "trajectories": "collector(steps=…)",
        "episodes": "collector(episodes=…)",
        "trajectories.advantage": "gae_estimator",
        "episodes.returns": "monte_carlo_estimator",
        "train_data.advantage": "gae_estimator or monte_carlo_estimator before epochs",
    }

    def arrays(self, name: str) -> Any:
        """`obs`, `action`, `inference_output` or `trajectories` as NumPy arrays, not copied."""
        value = getattr(self, ARRAY_FIELDS[name])
        if type(value) is np.ndarray or value is None or is_arrays(value):
            return value
        from rlweave.framework.batch import as_arrays  # loads torch

        return as_arrays(value)

    def plain(self, name: str) -> Any:
        """The same as `arrays`, but a simulator's data stay tensors on their device."""
        if self._env is None or self._env.device is None:
            return self.arrays(name)
        from rlweave.framework.batch import as_dict  # loads torch

        return as_dict(getattr(self, name))


# Making a tensor costs as much as a step of a small environment. So these fields may be given
# NumPy arrays, or dicts of them, and turn into tensors only when something reads them.
ARRAY_FIELDS = {
    name: f"_given_{name}" for name in ("obs", "action", "inference_output", "trajectories")
}


def _tensors_on_demand(slot: Any) -> property:
    def get(ctx: OnlineRLContext) -> Any:
        value = slot.__get__(ctx)
        if type(value) in (dict, np.ndarray):
            from rlweave.framework.batch import as_batch  # loads torch

            slot.__set__(ctx, value := as_batch(value))
        return value

    return property(get, slot.__set__)


for _name, _alias in ARRAY_FIELDS.items():
    setattr(OnlineRLContext, _alias, getattr(OnlineRLContext, _name))
    setattr(OnlineRLContext, _name, _tensors_on_demand(getattr(OnlineRLContext, _name)))


def field_names(cls: type[Context]) -> list[str]:
    if inspect.get_annotations(cls).keys() - {"_", *cls.__dataclass_fields__}:
        raise WiringError(f"{cls.__name__} adds fields; decorate it with @dataclass(slots=True)")
    private = ("_stopping", "_deferred", "_padding", "_env", "_limits")
    return [f.name for f in dataclasses.fields(cls) if f.name not in private]


def _find_transient_fields(cls: type[Context]) -> dict[str, Any]:
    """Each transient field's factory, or `None`."""
    return {
        f.name: None if f.default_factory is dataclasses.MISSING else f.default_factory
        for f in dataclasses.fields(cls)
        if f.metadata.get("transient")
    }


transient_fields: Callable[[type], dict[str, Any]] = functools.cache(_find_transient_fields)


def optional_fields(cls: type[Context]) -> list[str]:
    return [f.name for f in dataclasses.fields(cls) if f.metadata.get("optional")]


def kept_fields(cls: type[Context]) -> list[str]:
    return [name for name in field_names(cls) if name not in transient_fields(cls)]
