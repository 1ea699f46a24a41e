"""Registers MinAtar's games, for `--env minatar_envs:MinAtar/Breakout-v1`."""

import minatar.gym

minatar.gym.register_envs()
