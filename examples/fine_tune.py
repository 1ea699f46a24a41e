"""Fine-tune an offline agent online, on batches that are half its dataset and half new steps.

rlweave train iql --dataset DIR --run-dir runs/iql && python fine_tune.py runs/iql
"""

import sys
from pathlib import Path

from rlweave import OnlineRLContext, Task, every, load_policy, repeat, tune_process
from rlweave.data import ReplayBuffer, WeightedMix, load_dataset
from rlweave.middleware import (
    checkpointer,
    collector,
    data_fetcher,
    data_pusher,
    evaluator,
    logger,
    trainer,
)
from rlweave.recipes import load_config

offline_run, folder = Path(sys.argv[1]), "runs/fine-tuned"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 20_000

tune_process()
config = load_config(offline_run / "config.toml")
policy = load_policy(offline_run)  # with its critics, its normaliser and its scale of rewards
fresh = ReplayBuffer(100_000)
both = WeightedMix(
    {"dataset": load_dataset(config.dataset), "fresh": fresh}, {"dataset": 0.5, "fresh": 0.5}
)

with Task(OnlineRLContext()) as task:
    task.use(
        collector(policy, config.make_env(), steps=8),
        data_pusher(fresh),
        repeat(data_fetcher(both, 256), trainer(policy), times=8),
        every(evaluator(policy, config.make_eval_env()), env_steps=2_000, at_start=True),
        logger(folder, env_steps=1_000),
        checkpointer(folder, env_steps=10_000),
    )
    task.resume(folder, missing_ok=True)
    ctx = task.run(max_env_steps=steps)
