"""One counting task behind fakes of the simulators' packages. Each names its source.

The count is the observation, and each step pays 1. Environment `i` ends after `lengths[i]` steps:
by its task if `i` is even, and else by time.
"""

import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch

from tests.tensor.fakes import box


class _Count:
    def __init__(self, num_envs=2, lengths=(3,)):
        self.num_envs, self.device, self.pay = num_envs, "cpu", 1.0
        self.lengths = torch.tensor(lengths).repeat(num_envs)[:num_envs]
        self.is_even = torch.arange(num_envs) % 2 == 0
        self.count = torch.zeros(num_envs)

    def advance(self, ages):
        """The reward, the task's own ends, and the time-outs."""
        self.count += 1
        is_done = self.is_even & (self.count >= self.lengths)
        is_late = ~self.is_even & (ages >= self.lengths)
        return torch.full_like(self.count, self.pay), is_done, is_late


class _Terrain:
    """A `curriculum_manager`. Each reset moves the levels, as `terrain_levels_vel` does."""

    def __init__(self, env):
        self.env, self.levels = env, torch.zeros(env.num_envs)

    def compute(self, env_ids=None):
        has_come_far = self.env.count[env_ids] >= self.env.lengths[env_ids]
        self.levels[env_ids] += torch.where(has_come_far, 1, -1)


class _Managed(_Count):
    """What the `ManagerBasedRLEnv` of Isaac Lab and that of mjlab have in common."""

    def __init__(self, num_envs, widths, finite=False, **task):
        super().__init__(num_envs, **task)
        self.cfg, self.extras = SimpleNamespace(is_finite_horizon=finite), {}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self.max_episode_length, self.common_step_counter = int(self.lengths.max()), 0
        self.curriculum_manager = _Terrain(self)
        self.obs_buf = {name: torch.zeros(num_envs, width) for name, width in widths.items()}

    def observe(self):
        for buffer in self.obs_buf.values():
            buffer[:] = self.count[:, None]
        return self.obs_buf  # the same tensors each time

    def seed(self, seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)

    def physics(self):
        self.episode_length_buf += 1
        self.common_step_counter += 1
        return self.advance(self.episode_length_buf)

    def _reset_idx(self, env_ids):
        self.curriculum_manager.compute(env_ids=env_ids)
        self.extras["log"]["Episode_Reward/alive"] = self.count[env_ids].mean()
        self.extras["log"]["Curriculum/resets"] = float(len(env_ids))
        self.count[env_ids], self.episode_length_buf[env_ids] = 0, 0


class IsaacLab(_Managed, gym.Env):
    """Isaac Lab 2.3's `manager_based_rl_env.py`, with the `final_obs` that 3.0 can add.

    With `staggers` it draws ages at a full reset, as `anymal_c_env.py` does.
    """

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs=2, widths=None, keeps_last=True, staggers=False, **task):
        super().__init__(num_envs, widths or {"policy": 1, "critic": 2}, **task)
        parts = [(name, box(x.shape[1])) for name, x in self.obs_buf.items()]
        self.single_observation_space, self.single_action_space = gym.spaces.Dict(parts), box(1)
        self.keeps_last, self.staggers = keeps_last, staggers

    def _reset_idx(self, env_ids):
        self.extras["log"] = {}  # and it stays until the next reset
        super()._reset_idx(env_ids)
        if self.staggers and len(env_ids) == self.num_envs:
            self.episode_length_buf = torch.randint(self.max_episode_length, (self.num_envs,))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.seed(seed)
        self._reset_idx(torch.arange(self.num_envs))
        return self.observe(), self.extras

    def step(self, action):
        action.clamp_(-1, 1)
        reward, terminated, time_outs = self.physics()
        if len(env_ids := (terminated | time_outs).nonzero()[:, 0]):
            if self.keeps_last:  # and it is never cleared
                self.extras["final_obs"] = {k: x.clone() for k, x in self.observe().items()}
            self._reset_idx(env_ids)
        return self.observe(), reward, terminated, time_outs, self.extras


def isaac_lab(num_envs=2, agent=None, **options):
    """As `gymnasium.make` gives it: with its agent's config, in a wrapper that hides it."""
    env = IsaacLab(num_envs, **options)
    kwargs = {"rsl_rl_cfg_entry_point": agent} if agent else {}
    env.spec = gym.envs.registration.EnvSpec("Isaac-Count-v0", IsaacLab, kwargs=kwargs)
    return gym.wrappers.OrderEnforcing(env)


class DexterousAgent:
    """As `kuka_allegro/agents/rsl_rl_ppo_cfg.py`, whose actor needs more than `policy`."""

    def __init__(self):
        self.obs_groups = {"policy": ["policy", "proprio"], "critic": ["policy", "critic"]}


@dataclass
class OwnBox:
    shape: tuple
    dtype: str = "float32"
    low: float = -np.inf
    high: float = np.inf


@dataclass
class OwnDict:
    shape: tuple = ()
    spaces: dict = field(default_factory=dict)


class Mjlab(_Managed):
    """mjlab 1.6's `manager_based_rl_env.py`, with the classes of its `utils/spaces.py`."""

    def __init__(self, num_envs=2, auto_reset=True, **task):
        super().__init__(num_envs, {"actor": 1, "critic": 2}, **task)
        self.cfg.auto_reset = auto_reset
        parts = {name: OwnBox(x.shape[1:]) for name, x in self.obs_buf.items()}
        self.single_observation_space = OwnDict(spaces=parts)
        self.single_action_space = OwnBox((1,))
        self.outputs = torch.zeros(num_envs), *torch.zeros(2, num_envs, dtype=torch.bool)
        self._manual_reset_pending = torch.zeros(num_envs, dtype=torch.bool)

    def reset(self, *, seed=None, env_ids=None, options=None):
        env_ids = torch.arange(self.num_envs) if env_ids is None else env_ids
        if seed is not None:
            self.seed(seed)
        self.extras["log"], self._manual_reset_pending[env_ids] = {}, False
        self._reset_idx(env_ids)
        return self.observe(), self.extras

    def step(self, action):
        assert not self._manual_reset_pending.any(), "a finished environment was not reset"
        self.extras["log"] = {}
        for kept, new in zip(self.outputs, self.physics(), strict=True):
            kept.copy_(new)
        env_ids = (self.outputs[1] | self.outputs[2]).nonzero()[:, 0]
        if not self.cfg.auto_reset:
            self._manual_reset_pending[env_ids] = True
        elif len(env_ids):
            self._reset_idx(env_ids)
        return self.observe(), *self.outputs, self.extras


class TensorDict:
    """Like the real one, no `dict`."""

    def __init__(self, parts):
        self._parts = parts
        self.keys, self.items, self.values = parts.keys, parts.items, parts.values

    def __getitem__(self, key):
        return self._parts[key]


class RslRlWrapper:
    """`RslRlVecEnvWrapper`, of mjlab's `rl/vecenv_wrapper.py`. Isaac Lab's does the same."""

    num_actions = 1

    def __init__(self, num_envs=2, **options):
        self.unwrapped, self.num_envs = Mjlab(num_envs, **options), num_envs
        self.cfg, self.device = self.unwrapped.cfg, torch.device("cpu")
        self.max_episode_length = self.unwrapped.max_episode_length

    @property
    def episode_length_buf(self):
        return self.unwrapped.episode_length_buf

    def get_observations(self):
        return TensorDict(self.unwrapped.observe())

    def reset(self):
        obs, extras = self.unwrapped.reset()
        return TensorDict(obs), extras

    def step(self, action):
        obs, reward, terminated, truncated, extras = self.unwrapped.step(action)
        if not self.cfg.is_finite_horizon:
            extras["time_outs"] = truncated
        return TensorDict(obs), reward, (terminated | truncated).long(), extras


class BaseEnv(_Count):
    """ManiSkill 3.0's `envs/sapien_env.py`, with the time limit of `utils/registration.py`."""

    __module__ = "mani_skill.envs.sapien_env"
    single_observation_space, single_action_space = box(1), gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.count[(options or {}).get("env_idx", slice(None))] = 0
        return self.count[:, None].clone(), {"success": torch.zeros_like(self.is_even)}

    def step(self, action):
        reward, success, is_late = self.advance(self.count + 1)
        return self.count[:, None].clone(), reward, success.clone(), is_late, {"success": success}


class ManiSkill:
    """`ManiSkillVectorEnv`, of `vector/wrappers/gymnasium.py`, with `record_metrics`."""

    auto_reset, metadata = True, {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, num_envs=2, **task):
        self.unwrapped, self.num_envs = BaseEnv(num_envs, **task), num_envs
        self.reset = self.unwrapped.reset

    def step(self, action):
        obs, reward, terminations, truncations, infos = self.unwrapped.step(action)
        infos["episode"] = {"return": obs[:, 0]}  # so far, for every environment
        if (dones := terminations | truncations).any():
            last = {"final_observation": obs, "final_info": infos}
            obs, infos = self.reset(options={"env_idx": dones.nonzero()[:, 0]})
            infos |= last | {"_final_observation": dones, "_final_info": dones}
        return obs, reward, terminations, truncations, infos


# Stands in for the module jax, with whole numbers for keys.
JAX = SimpleNamespace(
    random=SimpleNamespace(
        fold_in=lambda key, number: key + number + 1,
        split=lambda key, count: np.random.SeedSequence(key).generate_state(count),
    )
)


class FixedStarts(_Count):
    """`RSLRLBraxWrapper`, of MuJoCo Playground 0.2's `_src/wrapper_torch.py`.

    The privileged group shows each environment's key, from which it starts every episode.
    """

    num_actions = 1

    def __init__(self, num_envs=2, seed=0, **task):
        super().__init__(num_envs, **task)
        del self.device  # it has one only on a GPU
        self.key, self.max_episode_length = seed, int(self.lengths.max())
        self.key_reset = JAX.random.split(seed, num_envs)

    def observe(self):
        state = self.count[:, None].clone()
        return TensorDict({"state": state, "privileged_state": torch.cat([state, self.start], 1)})

    def reset(self):
        self.start = torch.tensor(self.key_reset / 2**32, dtype=torch.float32)[:, None]
        self.count.zero_()
        return self.observe()

    get_observations = reset

    def step(self, action):
        reward, is_done, is_late = self.advance(self.count + 1)
        extras = {"time_outs": is_late.float(), "observations": {"critic": None}}
        extras["log"] = {"reward/count": self.count.mean().item()}
        self.count *= ~(is_done | is_late)
        return self.observe(), reward, (is_done | is_late).float(), extras


class Playground(FixedStarts):
    __module__ = "mujoco_playground._src.wrapper_torch"


class VecEnv(_Count):
    """rsl_rl 6.1's `VecEnv`, which has no `reset`. It reports as Genesis's locomotion tasks do."""

    num_actions = 1

    def __init__(self, num_envs=2, **task):
        super().__init__(num_envs, **task)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.int32)
        self.max_episode_length, self.cfg, self.extras = int(self.lengths.max()), {}, {}

    def get_observations(self):
        return TensorDict({"policy": self.count[:, None].clone()})

    def step(self, action):
        self.episode_length_buf += 1
        reward, is_done, is_late = self.advance(self.episode_length_buf)
        ended = is_done | is_late
        self.extras["time_outs"] = is_late.float()
        self.extras["episode"] = {
            "rew_alive": (self.count * ended).sum() / ended.sum().clamp(min=1)
        }
        self.count[ended], self.episode_length_buf[ended] = 0, 0
        return self.get_observations(), reward, ended, self.extras
