"""Factories for two real simulators, on tasks whose assets come in their packages.

Each needs a virtual environment of its own, with `playground tensordict` or `genesis-world`.
docs/results.md has the commands that train on them.
"""

from typing import Any

import torch
from torch import Tensor


def playground(num_envs: int, seed: int, task: str = "CartpoleBalance", steps: int = 200) -> Any:
    """MuJoCo Playground, through its own wrapper for rsl_rl."""
    from mujoco_playground import registry, wrapper_torch

    env = registry.load(task, config_overrides={"impl": "jax"})
    return wrapper_torch.RSLRLBraxWrapper(env, num_envs, seed, steps, action_repeat=1)


class Go2:
    """Genesis's quadruped is paid to walk forwards at 0.5 m/s. It has rsl_rl's interface."""

    num_actions, max_episode_length = 12, 200

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        import genesis as gs

        if not gs._initialized:
            gs.init(backend=gs.cpu if device == "cpu" else gs.gpu, logging_level="warning")
        self.num_envs, self.device = num_envs, gs.device
        self.scene = gs.Scene(
            sim_options=gs.options.SimOptions(dt=0.02, substeps=2),
            rigid_options=gs.options.RigidOptions(enable_self_collision=False),
        )
        self.scene.add_entity(gs.morphs.Plane())
        body = gs.morphs.URDF(file="urdf/go2/urdf/go2.urdf", pos=(0, 0, 0.35))
        self.robot = self.scene.add_entity(body)
        self.scene.build(n_envs=num_envs)
        self.motors = list(range(6, 18))  # four hips, four thighs, four calves
        self.robot.set_dofs_kp([20.0] * 12, self.motors)
        self.robot.set_dofs_kv([0.5] * 12, self.motors)
        self.start = self.robot.get_qpos()[0].clone()
        self.start[7:] = torch.tensor([0.0, 0.8, -1.5]).repeat_interleave(4)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.int64, device=self.device)

    def get_observations(self) -> dict[str, Tensor]:
        return {
            "policy": torch.cat([self.robot.get_qpos()[:, 2:], self.robot.get_dofs_velocity()], 1)
        }

    def reset(self) -> dict[str, Tensor]:
        self._restart(torch.arange(self.num_envs, device=self.device))
        return self.get_observations()

    def _restart(self, rows: Tensor) -> None:
        poses = self.start.repeat(len(rows), 1)
        poses[:, 7:] += 0.1 * torch.randn_like(poses[:, 7:])
        self.robot.set_qpos(poses, envs_idx=rows, zero_velocity=True)
        self.episode_length_buf[rows] = 0

    def step(self, action: Tensor) -> tuple[Any, ...]:
        self.robot.control_dofs_position(self.start[7:] + 0.25 * action, self.motors)
        self.scene.step()
        self.episode_length_buf += 1
        pose, speed = self.robot.get_qpos(), self.robot.get_vel()[:, 0]
        has_fallen = (pose[:, 4:6].norm(dim=1) > 0.25) | (pose[:, 2] < 0.15)
        is_late = self.episode_length_buf >= self.max_episode_length
        extras: dict[str, Any] = {"time_outs": is_late & ~has_fallen}
        if len(rows := (has_fallen | is_late).nonzero()[:, 0]):
            extras["episode"] = {"distance": pose[rows, 0].mean()}
            self._restart(rows)
        reward = (-((speed - 0.5) ** 2) / 0.1).exp()
        return self.get_observations(), reward, has_fallen | is_late, extras
