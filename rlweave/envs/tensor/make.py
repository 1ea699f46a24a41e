"""From a bundled task's id, a factory or a built simulator to a manager."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rlweave.envs.errors import FAILURES, failure
from rlweave.envs.global_random import GlobalRandom
from rlweave.envs.keywords import plain_keywords
from rlweave.envs.tensor.manager import TensorManager
from rlweave.envs.tensor.simulator import Simulator, takes
from rlweave.framework.devices import usable_device
from rlweave.framework.errors import ConfigError, RlweaveError, suggest
from rlweave.framework.limits import require_room
from rlweave.framework.options import Positive, check
from rlweave.framework.process import learner_rank, learner_seed
from rlweave.framework.user_code import import_target, is_target

_BUNDLED = ("CartPole-v1", "Pendulum-v1", "Acrobot-v1")


def tensor_manager(
    env: Any,
    num_envs: int | None,
    *,
    seed: int,
    device: Any,
    env_kwargs: Mapping[str, Any],
    wrappers: Sequence[Any],
    mask_key: str | None,
    action_bound: float | None,
    as_is: bool,
) -> TensorManager:
    bound = check("action_bound", action_bound, Positive | None)
    if isinstance(wrappers, str) or not all(map(callable, wrappers)):
        raise ConfigError("Gymnasium's wrappers work on arrays; wrap a simulator in its factory")
    own_seed = learner_seed(seed, learner_rank())  # some can be seeded only as they are built
    wanted = None if device is None else usable_device(device)
    usual = torch.get_default_device()
    if isinstance(env, str) or inspect.isclass(env) or not hasattr(env, "step"):
        name = env if isinstance(env, str) else getattr(env, "__name__", "the simulator")
        require_room(256 * (num_envs or 1), "a simulator", {"num_envs": num_envs})
        run = {"num_envs": num_envs, "device": wanted and str(wanted), "seed": own_seed}
        given = _built(name, _factory(env), run, env_kwargs, as_is)
    elif env_kwargs or num_envs not in (None, getattr(env, "num_envs", num_envs)):
        raise ConfigError("this simulator is already built; leave out num_envs and env_kwargs")
    else:
        name, given = type(getattr(env, "unwrapped", env)).__name__, env
    if (own := torch.get_default_device()) != usual:  # as after Genesis's `init`
        torch.set_default_device(None if usual.type == "cpu" else usual)
    simulator = Simulator(
        functools.reduce(lambda x, wrap: wrap(x), wrappers, given),
        name,
        bound,
        own_seed,
        None if own == usual else own,
    )
    manager = TensorManager(simulator, seed=seed, mask_key=mask_key)
    if wanted not in (None, simulator.device):
        raise ConfigError(
            f"{name} is on {simulator.device}, and device is {wanted}; set device to that, or "
            "give its factory a `device` parameter"
        )
    return manager


def _factory(env: Any) -> Any:
    if isinstance(env, str) and env in _BUNDLED:
        env = f"rlweave.envs.tasks.classic_tensors:{env.removesuffix('-v1')}"
    if isinstance(env, str):
        if not is_target(env):
            raise ConfigError(
                f"{env!r} has no bundled tensor version; {suggest(env, _BUNDLED)} (a simulator of "
                "your own is module:factory)"
            )
        found = import_target(env)
    else:
        found = env
    if not callable(found):
        raise ConfigError(f"{env!r} is no simulator, nor a function or class that builds one")
    return found


def _built(
    name: str, factory: Any, run: Mapping[str, Any], kwargs: Mapping[str, Any], as_is: bool
) -> Any:
    """The factory gets `num_envs`, `device` and `seed` if it has parameters of these names."""
    given = {k: x for k, x in run.items() if x is not None and takes(factory, k, by_name=True)}
    for key in given.keys() & kwargs.keys():
        raise ConfigError(f"{key} is a setting of its own; take it out of env_kwargs")
    kwargs = kwargs if as_is else plain_keywords(factory, dict(kwargs))
    try:
        random = GlobalRandom(1)  # it may draw its terrain or its masses as it is built
        random.seed(0, run["seed"])
        return random.call(0, factory, **given, **kwargs)
    except RlweaveError:
        raise
    except FAILURES as error:
        raise failure(f"{name} could not be built", error) from error
