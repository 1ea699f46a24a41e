"""`check_policy`: trains a policy on each probe, and says which ability it lacks."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from gymnasium import Space

from rlweave.data import ReplayBuffer
from rlweave.envs import EnvManager, make_env
from rlweave.framework import ConfigError, Middleware, NonFiniteError, OnlineRLContext, Task, repeat
from rlweave.framework.options import Count, Fraction, Natural, Positive, check
from rlweave.middleware import (
    collector,
    data_fetcher,
    data_pusher,
    epochs,
    gae_estimator,
    monte_carlo_estimator,
    trainer,
)
from rlweave.testing.check_module import RULES, NotApplicable
from rlweave.testing.probes import PROBES, ActionKind, Memory, ObservedAction, Probe
from rlweave.testing.readings import Reading, first_values, read_actions, read_values
from rlweave.testing.reports import CheckError, PolicyReport, ProbeResult

PipelineName = Literal["rollout", "episodes", "replay"]
Pipeline: TypeAlias = Callable[[Any, EnvManager], Sequence[Middleware]]

_NUM_ENVS, _BATCH_SIZE, _SEQUENCES = 8, 64, 32
_UPDATES_PER_READING = 16
_LEAST_READINGS = 3  # right ones in a row, for a pass
_IDLE_ITERATIONS = 1000  # without an update, before a pipeline is refused


def check_policy(
    make_policy: Callable[[Space, Space], Any],
    *,
    actions: ActionKind | None = None,
    probes: Sequence[type[Probe]] | None = None,
    pipeline: PipelineName | Pipeline | None = None,
    gamma: float | None = None,
    tolerance: float = 0.05,
    max_train_iters: int = 3000,
    seed: int = 0,
) -> PolicyReport:
    """Train a new policy on each probe. Return the report, or raise a `CheckError` that has it.

    Args:
        make_policy: Builds a policy from an observation space and an action space.
        actions: "discrete" or "box". By default both, less any for which `make_policy` raises
            a `ConfigError`.
        probes: By default all of them, but `Memory` only for a policy with a `state_size`;
            and then the rules for a torch module: its modes, its parameters and its state.
        pipeline: "rollout" (GAE), "episodes" (Monte Carlo returns), "replay", or a function from
            the policy and the environments to a list of middleware. By default "rollout" for a
            policy with `values`, "episodes" for one that `reads` estimates, and else "replay".
        gamma: The discount that the values should show; by default `policy.gamma`.
        tolerance: How far a value may be from the true one.
        max_train_iters: How long to train on a probe before it has failed.
        seed: Seeds the probes and the sampling.
    """
    if not callable(make_policy) or (
        hasattr(make_policy, "learn") and not isinstance(make_policy, type)
    ):
        raise ConfigError(
            "check_policy needs a new policy for each probe; pass a class or a function that "
            "builds one from (observation_space, action_space)"
        )
    for probe in probes or ():
        if not (isinstance(probe, type) and issubclass(probe, Probe)):
            raise ConfigError(
                f"probes takes classes such as rlweave.testing.Discount, not {probe!r}"
            )
    trial = _Trial(
        make_policy,
        pipeline if callable(pipeline) else check("pipeline", pipeline, PipelineName | None),
        check("gamma", gamma, Fraction | None),
        check("tolerance", tolerance, Positive),
        check("max_train_iters", max_train_iters, Count),
        check("seed", seed, Natural),
        spares_memory=probes is None,
    )
    kinds = get_args(ActionKind) if actions is None else [check("actions", actions, ActionKind)]
    chosen = PROBES if probes is None else probes
    results = [trial.run(probe, kind) for kind in kinds for probe in chosen]
    taken = [result.actions for result in results if result.status != "skipped"]
    if probes is None and taken:
        results += [trial.check_rule(name, taken[-1]) for name in RULES]
    report = PolicyReport(tuple(results))
    if report.failed:
        names = ", ".join(dict.fromkeys(result.probe for result in report.failed))
        raise CheckError(f"the policy failed {names}\n{report}", report)
    if not report.passed:
        raise CheckError(f"no probe could be run, so nothing was checked\n{report}", report)
    return report


@dataclass(frozen=True)
class _Trial:
    make_policy: Callable[[Space, Space], Any]
    pipeline: PipelineName | Pipeline | None
    gamma: float | None
    tolerance: float
    max_train_iters: int
    seed: int
    spares_memory: bool

    def run(self, kind: type[Probe], actions: ActionKind) -> ProbeResult:
        probe, result = kind(actions), functools.partial(ProbeResult, kind.__name__, actions)
        try:
            policy = self.make_policy(probe.observation_space, probe.action_space)
        except ConfigError as refusal:
            return result("skipped", str(refusal))
        if kind is Memory and self.spares_memory and not getattr(policy, "state_size", 0):
            return result("skipped", "the policy is not recurrent")
        if _is_about_values(probe) and first_values(policy, probe) is None:
            return result("skipped", "the policy gives neither values nor q_values")
        if self.read(policy, probe).is_right:  # by luck, which would prove nothing
            probe = kind(actions, sign=-1)
        try:
            has_learned, reading, updates = self.train(policy, probe)
        except NonFiniteError as error:
            return result("failed", f"cannot {probe.ability}: {error}")
        detail = f"{reading} after {updates} updates"
        if has_learned:
            return result("passed", detail + self.caveat(policy, probe))
        hint = "it has not settled; raise max_train_iters" if reading.is_right else probe.hint
        return result("failed", f"cannot {probe.ability}: {detail}; {hint}")

    def check_rule(self, name: str, actions: Any) -> ProbeResult:
        probe, result = ObservedAction(actions), functools.partial(ProbeResult, name, actions)

        @contextmanager
        def trial() -> Iterator[tuple[Any, Task[Any]]]:
            policy = self.make_policy(probe.observation_space, probe.action_space)
            env = make_env(functools.partial(ObservedAction, actions), _NUM_ENVS, seed=self.seed)
            with env, Task(OnlineRLContext()) as task:
                yield policy, task.use(*self.steps(policy, probe, env))

        try:
            fault = RULES[name](trial)
        except (NotApplicable, NonFiniteError) as reason:  # a probe has failed on the latter
            return result("skipped", str(reason))
        return result("failed", fault) if fault else result("passed", str(RULES[name].__doc__))

    def discount(self, policy: Any) -> float:
        gamma = getattr(policy, "gamma", None) if self.gamma is None else self.gamma
        if gamma is None:
            raise ConfigError("the policy has no gamma; pass its discount as check_policy(gamma=…)")
        return gamma

    def read(self, policy: Any, probe: Probe) -> Reading:
        if _is_about_values(probe):
            return read_values(policy, probe, self.discount(policy), self.tolerance)
        return read_actions(policy, probe)

    def caveat(self, policy: Any, probe: Probe) -> str:
        is_discounted = _is_about_values(probe) and probe.length > 1
        if is_discounted and 1 - self.discount(policy) <= self.tolerance:
            return "; no discount at all would pass too, so try gamma=0.8"
        return ""

    def train(self, policy: Any, probe: Probe) -> tuple[bool, Reading, int]:
        """Go on until the answer has stayed right for as long as it took to reach.

        A value on its way to a wrong answer may pass through the right one.
        """
        factory = functools.partial(type(probe), probe.actions, probe.sign)
        with make_env(factory, _NUM_ENVS, seed=self.seed) as env, Task(OnlineRLContext()) as task:
            ctx, wrong_until, streak = task.use(*self.steps(policy, probe, env)).ctx, 0, 0
            while ctx.train_iter < self.max_train_iters:
                before = ctx.train_iter
                task.run(
                    max_train_iters=min(before + _UPDATES_PER_READING, self.max_train_iters),
                    max_iterations=ctx.iteration + _IDLE_ITERATIONS,
                )
                if ctx.train_iter == before:
                    raise ConfigError("the pipeline makes no updates; give it trainer(policy)")
                reading = self.read(policy, probe)
                wrong_until, streak = (
                    (wrong_until, streak + 1) if reading.is_right else (ctx.train_iter, 0)
                )
                if streak >= _LEAST_READINGS and ctx.train_iter >= 2 * wrong_until:
                    break
        return streak >= _LEAST_READINGS, reading, ctx.train_iter

    def steps(self, policy: Any, probe: Probe, env: EnvManager) -> Sequence[Middleware]:
        if callable(self.pipeline):
            return self.pipeline(policy, env)
        name = self.pipeline or _usual_pipeline(policy, probe)
        length = (4 if probe.length <= 4 else 16) if getattr(policy, "state_size", 0) else None
        if name == "replay":
            buffer, size = (
                ReplayBuffer(10_000, seed=self.seed),
                _SEQUENCES if length else _BATCH_SIZE,
            )
            fetch = data_fetcher(buffer, size, min_size=256, sequence_length=length)
            return [
                collector(policy, env, steps=2, random_steps=512),
                data_pusher(buffer),
                repeat(fetch, trainer(policy), times=8),
            ]
        # The estimators keep the policy's own discount: it is a part of what is being checked.
        gamma = getattr(policy, "gamma", self.gamma)
        feed = functools.partial(epochs, trainer(policy), batch_size=_BATCH_SIZE, seed=self.seed)
        if name == "episodes":
            return [
                collector(policy, env, episodes=_BATCH_SIZE // probe.length),
                monte_carlo_estimator(policy, gamma=gamma),
                feed(times=4),
            ]
        return [
            collector(
                policy,
                env,
                steps=_BATCH_SIZE // _NUM_ENVS if probe.length < 4 else 2 * probe.length,
            ),
            gae_estimator(policy, gamma=gamma),
            feed(times=4, sequence_length=length),
        ]


def _is_about_values(probe: Probe) -> bool:
    return probe.best_action(probe.cues[0]) is None


def _usual_pipeline(policy: Any, probe: Probe) -> PipelineName:
    if hasattr(policy, "values") and first_values(policy, probe) is not None:
        return "rollout"
    return "episodes" if {"advantage", "returns"} & {*getattr(policy, "reads", ())} else "replay"
