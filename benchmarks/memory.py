"""Tasks that hide a part of their state: a memory, beside a frame stack and RecurrentPPO.

Needs the `bench` extra. Stop it at any time, and the same command goes on. The contenders of a
task take equal steps, and their final policies are scored on the same new episodes.
"""

import argparse
import fnmatch
import json
import time
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

import rlweave
from rlweave.envs.make import env_factory
from rlweave.middleware import evaluator
from rlweave.recipes import RecipeConfig, preset_config

EPISODES, EVAL_SEED = 50, 2_000_000
TASKS = {  # a recipe, its preset, and the frames of the stack that is tried in place of its memory
    "pendulum": ("sac", "pendulum-memory", 16),
    "repeat-first": ("dqn", "repeat-first", 16),
    "cheetah": ("distill", "cheetah-student", 4),
}
CONTENDERS = ("memory", "stack", "recurrent-ppo")
CELLS = [("cheetah", "teacher"), *((task, name) for task in TASKS for name in CONTENDERS)]
_FORGETFUL = {"lstm_size": None, "gru_size": None, "last_action": False, "last_reward": False}


class Peer:
    """sb3-contrib's RecurrentPPO, with normalised inputs, and our discount and width of memory."""

    def __init__(self, config: RecipeConfig) -> None:
        from sb3_contrib import RecurrentPPO
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import VecNormalize

        factory = env_factory(config.env, wrappers=config.wrappers)
        gamma, is_box = (
            getattr(config.policy, "gamma", 0.98),
            bool(factory().observation_space.shape),
        )
        vector = make_vec_env(factory, 4, seed=config.seed)
        self._env = VecNormalize(vector, norm_obs=is_box, gamma=gamma)
        self._model = RecurrentPPO(
            "MlpLstmPolicy",
            self._env,
            learning_rate=1e-3,
            batch_size=256,
            gamma=gamma,
            policy_kwargs={"lstm_hidden_size": config.policy.gru_size},
            seed=config.seed,
            device="cpu",
        ).learn(config.max_env_steps)
        self._state: Any = None

    def reset(self, finished: Any) -> None:
        self._starts = np.array(finished)

    def collect(self, obs: Any, deterministic: bool = False) -> tuple[Any, None]:
        seen, starts = self._env.normalize_obs(obs.numpy()), self._starts
        action, self._state = self._model.predict(seen, self._state, starts, deterministic)
        self._starts = np.zeros_like(starts)
        return action, None


def trained(config: RecipeConfig, folder: Path) -> Any:
    if (folder / "checkpoints").is_dir():
        rlweave.open_run(folder, trust_code=True).resume(quiet=True)
    else:
        rlweave.train(config, run_dir=folder, quiet=True, overwrite=True)
    return rlweave.load_policy(folder)


def config_of(task: str, name: str, seed: int, root: Path) -> RecipeConfig:
    recipe, preset, frames = TASKS[task]
    config = preset_config(recipe, preset=preset)
    config = preset_config("ppo", config.env) if name == "teacher" else config
    changes: dict[str, Any] = {"seed": seed, "eval_env_steps": None}
    if recipe == "distill" and name != "teacher":
        changes["teacher"] = str(root / "cheetah-teacher-0")
    if name == "stack":
        wrappers = [*config.wrappers, f"FrameStackObservation({frames})"]
        changes |= {"wrappers": wrappers, "policy": _FORGETFUL}
        if recipe == "distill":  # the teacher's observation is not stacked
            changes["wrappers"] = [f"benchmarks.memory:stacked_for_the_student({frames})"]
    if name == "recurrent-ppo":
        changes["wrappers"] = [x.replace("Privileged", "Select") for x in config.wrappers]
    return config.merged(changes)


def stacked_for_the_student(env: Any, frames: int) -> Any:
    """HalfCheetah's last few positions, beside its whole present state."""
    import gymnasium as gym

    from rlweave.envs.spaces import PrivilegedDict

    positions = gym.spaces.Box(-np.inf, np.inf, (frames, 8), np.float64)
    space = PrivilegedDict(policy=positions, privileged=env.observation_space)
    space.actor_keys, space.critic_keys = ("policy",), ("policy", "privileged")
    stacked = gym.wrappers.FrameStackObservation(env, frames)
    return gym.wrappers.TransformObservation(
        stacked, lambda obs: {"policy": obs[:, :8], "privileged": obs[-1]}, space
    )


def result(task: str, name: str, seed: int, root: Path) -> dict[str, float]:
    """Only what is missing is trained."""
    folder = root / f"{task}-{name}-{seed}"
    if not (file := folder.with_suffix(".json")).exists():
        config, began = config_of(task, name, seed, root), time.process_time()
        policy = Peer(config) if name == "recurrent-ppo" else trained(config, folder)
        found = {"seconds": time.process_time() - began, "steps": config.max_env_steps}
        with config.make_env(10, seed=EVAL_SEED) as env:
            evaluator(policy, env, episodes=EPISODES)(ctx := rlweave.OnlineRLContext())
        root.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(found | {"score": ctx.eval_value}))
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'pendulum-*'")
    parser.add_argument("--folder", type=Path, default=Path("runs/memory"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    rlweave.tune_process()
    print("| task | learner | steps | mean | each seed | minutes |\n|---|---|--:|--:|---|--:|")
    for task, name in CELLS:
        if any(fnmatch.fnmatch(f"{task}-{name}", pattern) for pattern in given.patterns):
            seeds = [0] if name == "teacher" else given.seeds
            found = [result(task, name, seed, given.folder.absolute()) for seed in seeds]
            scores, minutes = [x["score"] for x in found], mean(x["seconds"] for x in found) / 60
            each = ", ".join(f"{x:,.2f}" for x in scores)
            figures = f"{found[0]['steps']:,} | {mean(scores):,.2f} | {each} | {minutes:.1f}"
            print(f"| {task} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
