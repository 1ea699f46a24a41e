"""What each of two learners runs: `python -m tests.cluster.together SCENE…`.

Each scene's result, or its error, goes to a file in the working directory, for the tests to judge.
"""

import contextlib
import copy
import io
import os
import sys
import time
import traceback
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rlweave import OfflineRLContext, OnlineRLContext, Task, every, repeat, when
from rlweave.cli import main
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework import RlweaveError
from rlweave.framework.batch import as_arrays, as_batch
from rlweave.framework.tree import map_leaves
from rlweave.middleware import (
    checkpointer,
    collector,
    data_fetcher,
    data_pusher,
    epochs,
    gae_estimator,
    logger,
    middleware,
    several_learners,
    trainer,
)
from rlweave.policies import DQNPolicy, Learner, NetworkOptions, PGPolicy, PPOPolicy, SACPolicy
from rlweave.recipes import save_config
from tests.faults.units import OTHERS, SAME, config_in
from tests.runs import tiny_config

RANK = int(os.environ.get("RANK", 0))
BOX, CHOICE = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Discrete(3)
# Adam would hide a gradient of the wrong size.
PLAIN = {"optimizer": "sgd", "learning_rate": 0.05, "hidden_sizes": (8,)}
# Each process would count only its own part of these made-up batches.
RAW = {"normalize_observations": False}


class Regressor(Learner):
    """A user's own, with a plain mean loss."""

    def __init__(self, **options):
        super().__init__(BOX, NetworkOptions(), **options)
        with self.building():
            self.net = nn.Linear(3, 1)
        self.optimizer = self.make_optimizer(self.net)

    def update(self, batch):
        loss = (self.net(batch["obs"])[:, 0] - batch["reward"]).square().mean()
        return {"loss": loss.detach(), "grad_norm": self.optimizer.minimize(loss)}


class QuietSAC(SACPolicy):
    """Its noise would differ between a batch and its parts."""

    def normal(self, *shape):
        return torch.full(shape, 0.3)


LEARNERS = {
    "ppo": lambda: PPOPolicy(BOX, BOX, target_kl=0.02, adaptive_kl=0.01, **PLAIN, **RAW),
    "ppo with adam": lambda: PPOPolicy(BOX, BOX, hidden_sizes=(8,), **RAW),
    "pg": lambda: PGPolicy(BOX, BOX, baseline=True, normalize_advantage=True, **PLAIN, **RAW),
    "dqn": lambda: DQNPolicy(BOX, CHOICE, **PLAIN, **RAW),
    "sac": lambda: QuietSAC(BOX, BOX, **PLAIN, **RAW),
    "own": lambda: Regressor(**PLAIN),
    "own, accumulating": lambda: Regressor(accumulate=2, max_grad_norm=0.1, **PLAIN),
}
SPLITS = {"halves": 32, "unequal": 13, "invalid rows": 32}


def rows_for(learner, seed, count=64):
    rng = np.random.default_rng(seed)
    obs, next_obs = rng.uniform(-1, 1, (2, count, 3)).astype(np.float32)
    reward, advantage = np.sort(rng.normal(size=(2, count))).astype(np.float32)  # parts differ
    rows = {"obs": obs, "next_obs": next_obs, "reward": reward, "terminated": reward > 1}
    rows |= {"truncated": reward > 9, "advantage": advantage, "returns": reward}
    if hasattr(learner, "collect"):
        rows["action"], output = copy.deepcopy(learner).collect(obs)
        rows |= {"inference_output": output} if output else {}
    return rows


def joined(*steps, ctx=None):
    return several_learners(Task(ctx or OnlineRLContext()).use(*steps))


def given(field, value):
    return middleware(writes=f"{field}.*")(lambda ctx: setattr(ctx, field, as_batch(value())))


def parts_of_a_batch():
    """For each case: the weights at first, after four updates alone, and after them together."""
    found = {}
    for name, make in LEARNERS.items():
        for split, cut in SPLITS.items():
            alone, ours = make(), make()
            first, mine = copy.deepcopy(alone.weights()), slice(cut, None) if RANK else slice(cut)
            is_valid = np.arange(64) >= (19 if split == "invalid rows" else 0)
            batches = [rows_for(alone, seed) | {"valid": is_valid} for seed in range(4)]
            outputs = []
            for learner, rows in ((alone, slice(None)), (ours, mine)):
                turns = iter([map_leaves(lambda x, r=rows: x[r][:, None], b) for b in batches])
                task = Task(OnlineRLContext()).use(
                    given("trajectories", turns.__next__), epochs(trainer(learner), batch_size=64)
                )
                task = several_learners(task) if learner is ours else task
                outputs.append(as_arrays(task.run(max_iterations=4).train_output))
            found[name, split] = first, alone.weights(), ours.weights(), *outputs
    return found


def unequal_numbers_of_minibatches():
    """The first learner has rows for three updates, and the second for one or for none."""
    found = {}
    for count in (8, 0):
        alone, ours = Regressor(**PLAIN), Regressor(**PLAIN)
        big, small = (rows_for(alone, seed, 1) for seed in (0, 1))
        batch = map_leaves(lambda x: x.repeat(24, 0)[:, None], small if RANK else big)
        batch["valid"] = np.arange(24)[:, None] < (count if RANK else 24)
        ctx = joined(
            given("trajectories", lambda batch=batch: batch),
            epochs(
                middleware(writes="train_kwargs")(
                    lambda ctx: ctx.train_kwargs.update(learning_rate=0.1 / (1 + ctx.train_iter))
                ),
                trainer(ours),
                batch_size=8,
            ),
        ).run(max_iterations=1)
        both = {key: np.concatenate([big[key], small[key]]) for key in big}
        for k, rows in enumerate([both if count else big, big, big], 1):
            alone.learn(as_batch(rows), learning_rate=0.1 / k)
        found[count] = ctx.train_iter, alone.weights(), ours.weights()
    return found


def a_hand_built_pipeline():
    torch.manual_seed(RANK)  # a user's own network, which each process draws differently
    env = make_env("CartPole-v1", 2, vector="native")  # its autoreset steps are not valid
    encoder = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    policy = DQNPolicy(
        env.observation_space, env.action_space, encoder=encoder, normalize_observations=True
    )
    buffer, ticks = ReplayBuffer(1000), []

    def slow(ctx):
        time.sleep(0.01 * RANK)
        ctx.metrics.add("rank", RANK)
        if RANK and ctx.iteration == 7:
            ctx.stop()

    with joined(
        collector(policy, env, steps=20, random_steps=160),
        data_pusher(buffer),
        repeat(data_fetcher(buffer, 8, min_size=30 + 70 * RANK), trainer(policy), times=2),
        slow,
        every(lambda ctx: ticks.append(ctx.iteration), seconds=0.02),
        logger("hand", env_steps=100, console=False),
        checkpointer("hand", seconds=0.03),
    ) as task:
        ctx = task.resume("hand", missing_ok=True).run()
    counts = ctx.iteration, ctx.env_step, ctx.train_iter
    moments = policy.prepare.normalizers()[0][1].moments
    seen = as_arrays(buffer[:])
    return counts, ticks, policy.weights(), (moments.mean, moments.variance), seen


def one_dataset():
    learner, buffer = Regressor(), ReplayBuffer(1000)
    buffer.push(rows_for(learner, 0, 1000))
    task = joined(data_fetcher(buffer, 8), trainer(learner), ctx=OfflineRLContext())
    return task.run(max_iterations=1).train_data.reward.tolist()


class OwnAdam(Regressor):
    def __init__(self):
        super().__init__()
        self.adam = torch.optim.Adam(self.net.parameters())


class Drifting(Regressor):
    def update(self, batch):
        output = super().update(batch)
        self.net.bias.data += RANK
        return output


def mistakes():
    def attempt(learner, *more):
        try:
            rows = given("train_data", lambda: rows_for(learner, 0))
            joined(rows, trainer(learner), *more).run(max_iterations=3)
        except RlweaveError as error:
            return str(error)

    lone = when(lambda ctx: RANK, trainer(Regressor(), name="lone"))
    return attempt(OwnAdam()), attempt(Drifting()), attempt(Regressor(), lone)


def host_reads():
    """Of an iteration on a tensor simulator, and of one with four times the steps and updates."""
    from tests.tensor.reads import HostReads

    counts = []
    for steps in (8, 32):
        env = make_env("Pendulum-v1", 4, vector="tensor")
        policy = PPOPolicy(env.observation_space, env.action_space, normalize_observations=True)
        update = epochs(trainer(policy), batch_size=16)
        with joined(collector(policy, env, steps=steps), gae_estimator(policy), update) as task:
            task.run(max_iterations=2)
            with HostReads() as reads:
                task.run(max_iterations=3)
        counts.append(reads.counts.total())
    return counts


def command(*words):
    with contextlib.redirect_stderr(io.StringIO()) as error:
        return main([str(word) for word in words]), error.getvalue()


def recipe(name, variant=""):
    """Trains it to the end in `NAME-whole`, and with a pause in `NAME-parts`."""
    changes = {
        "": {},
        "tensor": {"vector": "tensor"},
        "lstm": {"vector": "native", "policy": {"lstm_size": 4}},
        "compiled": {"compile": True},
        "ray": {"workers": 1},
        "groups": {"env": "pettingzoo/mpe2.simple_speaker_listener_v4"},
    }[variant]
    config, stem = tiny_config(name, **changes), name + variant
    limit, half = f"--max-{config.unit.replace('_', '-')}", 250 if config.max_env_steps else 30
    save_config(config, file := Path(f"{stem}-{RANK}.toml"))
    train = "train", "--config", file, limit
    if (first := command(*train, 2 * half, "--run-dir", f"{stem}-whole"))[0]:
        return [first]
    second = command(*train, half, "--run-dir", f"{stem}-parts")
    return [first, second, command("resume", f"{stem}-parts", limit, 2 * half)]


def units(name):
    """Trains it in `units-NAME-0` and, with other units, in `units-NAME-1`."""
    results = []
    for k, other in enumerate([SAME, OTHERS[0]]):
        save_config(config_in(other, name), file := Path(f"units-{name}-{RANK}.toml"))
        results.append(command("train", "--config", file, "--run-dir", f"units-{name}-{k}"))
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    for scene in sys.argv[1:]:
        function, *arguments = scene.split(":")
        try:
            result = globals()[function](*arguments)
        except Exception:
            result = RuntimeError(traceback.format_exc())
        torch.save(result, f"{scene}.{RANK}.result")
