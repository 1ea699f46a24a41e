"""The options that every stock policy has."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from gymnasium import Space, spaces

from rlweave.envs.spaces import PrivilegedDict
from rlweave.framework.errors import ConfigError, RlweaveWarning, suggest
from rlweave.framework.options import Count, Fraction, NonNegative, Options, Positive
from rlweave.policies.nn.networks import Activation


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Options):
    learning_rate: NonNegative = 3e-4
    """The optimiser's step size, unless a schedule gives one."""
    optimizer: str = "adam"
    """An optimiser of torch.optim, by name: adam, adamw, radam, sgd, rmsprop…"""
    weight_decay: NonNegative | None = None
    """For the optimiser; by default its own."""
    betas: tuple[Fraction, ...] | None = None
    """For an optimiser of Adam's family, such as 0.9 0.999."""
    momentum: NonNegative | None = None
    """For sgd or rmsprop."""
    eps: Positive | None = None
    """Added to the optimiser's denominator; by default adam_epsilon, or the optimiser's own."""
    adam_epsilon: Positive = 1e-8
    """The default of eps for adam, adamw and radam."""
    max_grad_norm: Positive | None = None
    """Scale the gradient down to this norm."""
    max_grad_value: Positive | None = None
    """Clip each element of the gradient to this size, before the norm is clipped."""
    accumulate: Count = 1
    """Updates whose gradients are averaged for one step of the optimiser."""

    def optimizer_keywords(self) -> dict[str, Any]:
        """Those for torch's optimiser that are set, other than the rate."""
        names = ("weight_decay", "betas", "momentum", "eps")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(OptimizerOptions):
    """For anything that trains networks, such as a policy's wrapper."""

    # The options that change what the weights compute, but not their shapes. They are stored with
    # the weights, which then load only where these are the same.
    meaningful: ClassVar[tuple[str, ...]] = ("activation",)

    hidden_sizes: tuple[Count, ...] = (256, 256)
    """Widths of the hidden layers."""
    activation: Activation = "relu"
    """What follows each hidden layer."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """For convolutions and between hidden layers, in updates, on hardware that has bfloat16."""
    read_as: dict[str, str] = field(default_factory=dict)
    """How to read leaves of the observation, as values, picture or grid: obs=grid obs.map=values"""


@dataclass(frozen=True, kw_only=True)
class PolicyOptions(NetworkOptions):
    """The keywords of every stock policy."""

    gamma: Fraction = 0.99
    """The discount."""
    normalize_observations: bool = True
    """Standardise Box observations by their running moments."""
    normalize_values: bool = True
    """Learn values in a unit that follows the rewards. They are reported in the task's own."""
    actor_keys: tuple[str, ...] = ()
    """The keys of a Dict observation that it acts on; by default a simulator's own, or all (*)."""
    lstm_size: Count | None = None
    """Give the policy a memory: an LSTM of this width."""
    gru_size: Count | None = None
    """Or a GRU of this width."""
    last_action: bool = False
    """Show the memory the last action that ran."""
    last_reward: bool = False
    """Show the memory the last reward."""

    @property
    def has_memory(self) -> bool:
        return bool(self.lstm_size or self.gru_size)


@dataclass(frozen=True, kw_only=True)
class KeyedOptions(PolicyOptions):
    """For a policy with an actor and a critic, which may see different things."""

    meaningful: ClassVar[tuple[str, ...]] = ("activation", "actor_keys", "critic_keys")

    critic_keys: tuple[str, ...] = ()
    """Those that the critic sees. Acting needs none of them."""


ALL = "*"
_NAMES = ("actor_keys", "critic_keys")


def settled_keys(space: Space, options: Any) -> dict[str, tuple[str, ...]]:
    """The two options, checked and in the space's order. A simulator's groups fill empty ones."""
    settled: dict[str, tuple[str, ...]] = {}
    if getattr(space, "doubtful_keys", ()) and getattr(options, "actor_keys", None) == ():
        warnings.warn(
            f"the actor sees only {', '.join(space.actor_keys)}, and not "  # type: ignore[attr-defined]
            f"{', '.join(space.doubtful_keys)}, which may be privileged; to choose, give "  # type: ignore[attr-defined]
            "actor_keys (--policy.actor-keys), or give the simulator obs_groups",
            RlweaveWarning,
            stacklevel=2,
        )
    for name in (name for name in _NAMES if hasattr(options, name)):
        default = getattr(space, name) if isinstance(space, PrivilegedDict) else ()
        if not (keys := getattr(options, name) or default) or ALL in keys:
            settled[name] = ()
            continue
        if not isinstance(space, spaces.Dict):
            raise ConfigError(
                f"{name} chooses among the keys of a Dict observation, but this one is {space}; "
                "leave it out"
            )
        known = [*map(str, space.spaces)]
        for key in (key for key in keys if key not in known):
            raise ConfigError(f"{name}: the observation has no {key!r}; {suggest(key, known)}")
        settled[name] = tuple(key for key in known if key in keys)
    return settled


def part_of(space: Any, keys: Sequence[str]) -> Space:
    """The space with only these keys, or all of it if there are none."""
    return spaces.Dict([(k, x) for k, x in space.items() if str(k) in keys]) if keys else space
