from rlweave import OnlineRLContext, Task, every, repeat
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.middleware import (
    checkpointer, collector, data_fetcher, data_pusher, evaluator, logger, trainer,
)
from rlweave.policies import SACPolicy

env = make_env("Pendulum-v1", num_envs=1, seed=0)
eval_env = make_env("Pendulum-v1", num_envs=5, seed=1)
policy = SACPolicy(env.observation_space, env.action_space, learning_rate=1e-3, seed=0)
buffer = ReplayBuffer(100_000, seed=0)

with Task(OnlineRLContext()) as task:
    task.use(collector(policy, env, steps=8, random_steps=200))  # inferencer + rolloutor, repeated
    task.use(data_pusher(buffer))
    task.use(repeat(data_fetcher(buffer, batch_size=256), trainer(policy), times=8))
    task.use(every(evaluator(policy, eval_env, episodes=10), env_steps=2_000))
    task.use(logger("runs/sac"))
    task.use(checkpointer("runs/sac", env_steps=5_000))
    ctx = task.run(max_env_steps=20_000)
