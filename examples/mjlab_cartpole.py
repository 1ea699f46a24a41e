"""PPO on mjlab's Mjlab-Cartpole-Balance, whose best return is 50: python mjlab_cartpole.py [SEED]

mjlab pins its MuJoCo, so give it a virtual environment of its own, with rlweave's `onnx` extra.
The same simulator from the command line, in this folder:

    rlweave train ppo --env mjlab_cartpole:simulator --preset simulator --num-envs 256
"""

import sys

import mjlab.tasks  # noqa: F401 (it registers the tasks)
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import load_env_cfg

from rlweave import OnlineRLContext, Task, every, tune_process
from rlweave.envs import make_env
from rlweave.middleware import (
    checkpointer,
    collector,
    epochs,
    evaluator,
    gae_estimator,
    logger,
    trainer,
)
from rlweave.policies import PPOPolicy, export_onnx


def simulator(num_envs, device="cpu", task="Mjlab-Cartpole-Balance"):
    cfg = load_env_cfg(task)
    cfg.scene.num_envs = num_envs
    return ManagerBasedRlEnv(cfg, device=device)


def main(seed):
    tune_process()
    folder = f"runs/mjlab-cartpole-{seed}"
    env = make_env(simulator, 256, vector="tensor", seed=seed)
    eval_env = make_env(simulator, 16, vector="tensor", seed=seed + 1000)
    # mjlab's own settings for this task. Its groups "actor" and "critic" go to the two networks.
    policy = PPOPolicy(
        env.observation_space,
        env.action_space,
        activation="elu",
        learning_rate=1e-3,
        adaptive_kl=0.01,
        entropy_weight=0.01,
        value_weight=1.0,
        max_grad_norm=1.0,
        seed=seed,
    )
    with Task(OnlineRLContext()) as task:
        task.use(
            collector(policy, env, steps=32),
            gae_estimator(policy),
            epochs(trainer(policy), times=5, batch_size=2048, seed=seed),
            every(evaluator(policy, eval_env, episodes=16, stop_value=49.5), iterations=30),
            logger(folder, env_steps=50_000),
            checkpointer(folder, env_steps=250_000),
        )
        steps = task.run(max_iterations=120).env_step  # 983,040 steps at the most

    with make_env(simulator, 64, vector="tensor", seed=seed + 2000) as fresh:
        evaluator(policy, fresh, episodes=64)(ctx := OnlineRLContext())
    export_onnx(policy, f"{folder}/actor.onnx")  # its one input is obs.actor
    print(f"seed {seed}: return {ctx.eval_value:.2f} on 64 new episodes, after {steps:,} steps")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 0)
