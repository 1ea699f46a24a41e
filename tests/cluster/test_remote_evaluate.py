import torch

from rlweave import OnlineRLContext, Task, load_policy
from rlweave.framework.files import read_file
from rlweave.middleware import checkpointer, logger
from rlweave.middleware.remote.evaluate import remote_evaluator
from rlweave.policies import DQNPolicy
from rlweave.testing import check_middleware
from tests.cluster.toys import Steered, steered, wait_until
from tests.runs import logged


def prefer(policy, action):
    """Make it take `action`, which scores 5 times that."""
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.zero_()
            if parameter.shape == (10,):
                parameter[action] = 1


def test_each_score_is_credited_to_the_weights_that_earned_it(local_ray, tmp_path):
    policy = DQNPolicy(Steered.observation_space, Steered.action_space, hidden_sizes=())
    actions, hold, folder = {1: 7, 2: 1, 3: 2, 4: 9}, tmp_path / "hold-all", tmp_path / "run"

    def learn(ctx):
        ctx.env_step += 10
        ctx.train_iter += 1
        prefer(policy, actions.get(ctx.train_iter, 3))

    def best():
        saved = read_file(folder / "policies" / "best.pt", "policy")
        action = load_policy(folder, best=True).act([0.0])
        return action, saved["eval_value"], saved["env_step"], saved["train_iter"]

    step = remote_evaluator(
        policy, steered(tmp_path), episodes=3, env_steps=10, num_envs=2, stop_value=45
    )
    ending = logger(folder, console=False), checkpointer(folder)
    with Task(OnlineRLContext()).use(learn, step, *ending) as task:
        ctx = task.ctx

        # Training goes on while the evaluation of the first weights cannot.
        hold.touch()
        for _ in range(3):
            learn(ctx)
            step(ctx)
        assert ctx.eval_value is None
        saved = task.state_dict()
        hold.unlink()

        # The end of a run waits for that score, and then for the one that has fallen due.
        task.run(max_env_steps=30)
        assert best() == (7, 35, 10, 1)
        assert load_policy(folder).act([0.0]) == 2
        last = logged(folder)[-1]
        assert (last["eval/return_mean"], last["eval/env_step"]) == (10, 30)

        # After a resume, the weights that were being scored are scored again.
        task.load_state_dict(saved)
        ctx.reset()
        wait_until(lambda: step(ctx) or ctx.eval_value is not None)
        assert (ctx.eval_value, ctx.eval_output.returns.tolist()) == (35, [35] * 3)
        assert ctx.metrics.summary()["eval/train_iter"].mean == 1

        task.load_state_dict(saved)
        ctx.reset()
        assert check_middleware(step, ctx).best_eval_value == 35

        learn(ctx)
        wait_until(lambda: step(ctx) or ctx.is_stopping)
        assert (ctx.eval_value, ctx.best_policy["train_iter"]) == (45, 4)
