"""Collects from a `PureSimulator` with several steps of it and of the policy in each call."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from rlweave.envs import Step
from rlweave.framework import OnlineRLContext
from rlweave.framework.tree import Tree, map_leaves
from rlweave.middleware.rollout_log import step_logger
from rlweave.policies import Policy
from rlweave.policies.core.unrolling import Unroller


def fused_collector(policy: Any, env: Any) -> Callable[[OnlineRLContext, int], Tree] | None:
    """It does all that `inferencer` and `rolloutor` would in some steps, and returns those."""
    if not (isinstance(policy, Policy) and policy.device == env.device) or policy.reads_last_step:
        return None
    unroll, log = Unroller(policy, env.pure_step), step_logger(env, None)

    def collect(ctx: OnlineRLContext, steps: int) -> Tree:
        ctx._env = env
        if not env.steps_taken:  # the manager has just begun new episodes
            policy.reset(env.filled(1) > 0)
        if policy.state_size:
            policy.bind_env(env, is_new=not env.steps_taken)
        carry, rows = unroll(*env.begin_steps(steps), **ctx.collect_kwargs)
        newest = map_leaves(itemgetter(-1), rows)
        ctx.obs, ctx.action = newest["obs"], newest["action"]
        ctx.inference_output = newest.get("inference_output", {})
        rows |= env.finish_steps(carry, rows)
        rows["train_iter"] = env.filled(ctx.train_iter).repeat(steps, 1)
        log(ctx, Step(rows, steps * env.num_envs))
        ctx.env_step += steps * env.num_envs
        policy.observe(map_leaves(lambda x: x.flatten(0, 1), rows["obs"]))
        return rows

    return collect
