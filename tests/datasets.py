"""Small sets of demonstrations, made up or played at random."""

import atexit
import functools
import tempfile

import gymnasium as gym
import numpy as np

from rlweave import OnlineRLContext
from rlweave.data.dataset_writer import save_demonstrations
from rlweave.data.demonstrations import Demonstrations
from rlweave.envs import make_env
from rlweave.middleware import collector
from rlweave.policies import PGPolicy

LINE, PUSH = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Box(-1, 1, (1,))


def episode(states, rewards=None, actions=None):
    """One that passes through `states`, so it has one step fewer."""
    states = np.array(states, np.float32)
    steps = len(states) - 1
    return {
        "obs": states[:-1],
        "action": np.zeros((steps, 1), np.float32) if actions is None else np.array(actions),
        "reward": np.array(np.zeros(steps) if rewards is None else rewards, np.float32),
        "next_obs": states[1:],
        "terminated": np.zeros(steps, bool),
        "truncated": np.arange(steps) == steps - 1,
    }


def labelled(lengths, ranks=None):
    """Each state is (its episode's number, its time), and each reward the episode's number."""
    episodes = [
        episode([(k, t) for t in range(steps + 1)], [k] * steps) for k, steps in enumerate(lengths)
    ]
    return Demonstrations(LINE, PUSH, episodes, ranks=ranks)


@functools.cache
def random_dataset(env_id):
    """The folder of eight short episodes. It lasts as long as this process."""
    keywords = {"continuous": True} if env_id.startswith("LunarLander") else {}
    ctx = OnlineRLContext()
    with make_env(env_id, env_kwargs={"max_episode_steps": 12, **keywords}) as env:
        policy = PGPolicy(env.observation_space, env.action_space, hidden_sizes=())
        collector(policy, env, episodes=8)(ctx)
    folder = tempfile.TemporaryDirectory(prefix="rlweave-tests-")
    atexit.register(folder.cleanup)
    shown = Demonstrations(env.observation_space, env.action_space, ctx.episodes, ranks=range(8))
    save_demonstrations(shown, folder.name)
    return folder.name
