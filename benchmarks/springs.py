"""The simulator of the tensor workloads, which costs next to nothing, and rsl_rl's run on it."""

import tempfile
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

JOINTS = 12


class Springs:
    """Damped joints to hold at zero. Like most real ones, it gives no last observation.

    It observes each joint's position, speed and last action. A joint beyond 4 ends an episode.
    """

    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (3 * JOINTS,))
    single_action_space = gym.spaces.Box(-np.inf, np.inf, (JOINTS,))
    max_episode_length = 1000

    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs, self.device = num_envs, device

    def reset(self, *, seed: int | None = None) -> tuple[torch.Tensor, dict[str, Any]]:
        self.obs = torch.randn(self.num_envs, 3 * JOINTS, device=self.device) / 2
        self.starts = self.obs.clone()
        # Out of step, so that every rollout has some episodes that end.
        self.steps = torch.randint(self.max_episode_length, (self.num_envs,), device=self.device)
        return self.obs, {}

    def step(self, action: torch.Tensor) -> tuple[Any, ...]:
        position, speed, _ = self.obs.split(JOINTS, 1)
        speed = 0.9 * speed + 0.1 * (action.clamp(-1, 1) - position)
        position = position + 0.1 * speed
        self.steps += 1
        terminated, truncated = position.abs().amax(1) > 4, self.steps >= self.max_episode_length
        ended = terminated | truncated
        self.steps *= ~ended
        self.obs = torch.where(ended[:, None], self.starts, torch.cat([position, speed, action], 1))
        return self.obs, -position.square().mean(1), terminated, truncated, {}


class AsVecEnv:
    """The same in rsl_rl's interface."""

    num_actions, max_episode_length, cfg = JOINTS, Springs.max_episode_length, None

    def __init__(self, num_envs: int, device: str) -> None:
        from tensordict import TensorDict

        self.num_envs, self.device, self._springs = num_envs, device, Springs(num_envs, device)
        self._grouped = lambda obs: TensorDict({"policy": obs}, [num_envs])
        self._springs.reset()

    def get_observations(self) -> Any:
        return self._grouped(self._springs.obs)

    def step(self, action: torch.Tensor) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, _ = self._springs.step(action)
        return self._grouped(obs), reward, terminated | truncated, {"time_outs": truncated}


def run_rsl_rl(
    settings: dict[str, Any], compiles: bool, device: str, report: Callable[[int, int], None]
) -> None:
    """Its own runner, with its logger and its check for NaN, as ours has. It never returns."""
    from rsl_rl.runners import OnPolicyRunner

    policy, rows = settings["policy"], settings["num_envs"] * settings["collect_steps"]
    network = {"class_name": "MLPModel", "hidden_dims": policy["hidden_sizes"], "activation": "elu"}
    minibatches = rows // settings["batch_size"]
    config = {
        "num_steps_per_env": settings["collect_steps"],
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": settings["epochs"],
            "num_mini_batches": minibatches,
            "use_clipped_value_loss": False,
            "rnd_cfg": None,
        },
        "save_interval": 10**9,
        "torch_compile_mode": "default" if compiles else None,
    }
    with tempfile.TemporaryDirectory() as folder:
        runner = OnPolicyRunner(AsVecEnv(settings["num_envs"], device), config, folder, device)
        updates = settings["epochs"] * minibatches
        runner.iteration_callbacks.append(
            lambda _, k, *__: report((k + 1) * rows, (k + 1) * updates)
        )
        runner.learn(10**9)
