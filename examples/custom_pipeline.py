"""PPO on CartPole, with a stateful middleware and a loss term of your own."""

from rlweave import OnlineRLContext, Task, every
from rlweave.envs import make_env
from rlweave.framework import Record
from rlweave.middleware import (
    checkpointer,
    collector,
    epochs,
    evaluator,
    gae_estimator,
    logger,
    middleware,
    trainer,
)
from rlweave.policies import PPOPolicy


def novelty_bonus(scale, cell_size=0.1):
    """Add scale / √visits to the reward for reaching each cell of a grid."""
    memory = Record(visits={})  # named in `uses`, so checkpoints hold it

    @middleware(
        reads="trajectories", writes=("trajectories.reward", "metrics"), uses={"novelty": memory}
    )
    def novelty_bonus(ctx):
        data = ctx.trajectories  # [time, env]
        cells = (data.next_obs // cell_size).int().flatten(0, 1).tolist()
        bonuses = []
        for cell in map(tuple, cells):
            memory.visits[cell] = memory.visits.get(cell, 0) + 1
            bonuses.append(scale / memory.visits[cell] ** 0.5)
        data.reward = data.reward + data.reward.new_tensor(bonuses).view_as(data.reward)
        ctx.metrics.add("novelty/cells", len(memory.visits))

    return novelty_bonus


def symmetry_loss(policy, batch):
    """CartPole is the same in a mirror, so a state and its mirror image have one value.

    `batch` is a plain dict of tensors. Its `weight` is 0 in the rows that pad a short minibatch.
    """
    _, value = policy.assess(batch)
    _, mirrored = policy.assess({**batch, "obs": -batch["obs"]})
    return 0.1 * (batch["weight"] * (value - mirrored) ** 2).mean()


env = make_env("CartPole-v1", num_envs=8, seed=0)
eval_env = make_env("CartPole-v1", num_envs=5, seed=1)
policy = PPOPolicy(
    env.observation_space, env.action_space, learning_rate=1e-3, extra_loss=symmetry_loss, seed=0
)

with Task(OnlineRLContext()) as task:
    task.use(collector(policy, env, steps=64))
    task.use(novelty_bonus(scale=0.1))
    task.use(gae_estimator(policy))
    task.use(epochs(trainer(policy), times=8, batch_size=128))
    task.use(every(evaluator(policy, eval_env, episodes=5), env_steps=4_096))
    task.use(logger("runs/custom", overwrite=True))
    task.use(checkpointer("runs/custom", overwrite=True))
    print(task.describe())
    ctx = task.run(max_env_steps=8_192)

print(f"best mean return: {ctx.best_eval_value:.1f}")
