"""Reads a run's log, and says what looks wrong, why that may be, and what to try."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlweave.framework import CheckpointError, ConfigError
from rlweave.middleware.logfiles import METRICS, logged_rows
from rlweave.policies.core import format2
from rlweave.policies.core.loading import read_snapshot
from rlweave.policies.core.meaning import is_fact, stored_facts
from rlweave.recipes.config.files import CONFIG
from rlweave.recipes.config.toml import read_toml
from rlweave.runs.log import Level, Log, pooled

LEAST_ROWS = 10  # of the log, with updates between them. A shorter run shows no trend.
_LEAST_EPISODES = 10  # for a mean training return
Settings = dict[str, Any]


class Finding(NamedTuple):
    name: str
    seen: str
    cause: str
    advice: str

    def __str__(self) -> str:
        return f"{self.name}: {self.seen}\n  Likely cause: {self.cause}\n  Try: {self.advice}"


def diagnose(folder: str | os.PathLike[str]) -> list[Finding]:
    """What is wrong with the run that logged to this folder. Causes come before their effects.

    A healthy run gets nothing, and so does one that is too short to judge.
    """
    if (log := judgeable_log(Path(folder))) is None:
        return []
    settings: Settings = {"folder": folder}
    with suppress(ConfigError):  # a hand-built run has no config
        settings |= read_toml(Path(folder, CONFIG))
    checks = _constant_reward, _endless_episodes, _impossible_values, _blind_critic
    checks += _lost_entropy, _stuck_actions, _collapse, _no_gain  # type: ignore[assignment]
    return [finding for check in checks for finding in check(log, settings)]


def why_unjudged(folder: str | os.PathLike[str]) -> str | None:
    """If the run in this `folder` is too short for `diagnose`, a sentence that says so."""
    why = f"that takes {LEAST_ROWS} rows with new updates; train longer, or log more often"
    return None if judgeable_log(Path(folder)) else f"{folder} is too short to judge: {why}"


def judgeable_log(folder: Path) -> Log | None:
    if not (folder / METRICS).is_file():
        near = folder.parent if folder.is_file() else folder
        example = next((f", such as {x.parent}" for x in sorted(near.rglob(METRICS))), "")
        raise ConfigError(f"there is no {METRICS} in {folder}; give one run's folder{example}")
    rows = logged_rows(folder)
    return Log(rows) if len({row.get("train_iter") for row in rows}) >= LEAST_ROWS else None


def _number(x: float) -> str:
    return f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.3g}"


def _unless_unscaled(settings: Settings, cause: str, advice: str) -> tuple[str, str]:
    """A normaliser that is off is a likelier cause than any other. The weights show which is."""
    weights: dict[str, Any] = {}
    with suppress(CheckpointError):
        weights = format2.upgraded(read_snapshot(settings["folder"])["weights"])
    keys, prefixes = "\n".join(weights), [x.partition("meaning.")[0] for x in weights if is_fact(x)]
    facts = [fact for prefix in prefixes for fact in stored_facts(weights, prefix).items()]
    has_box = any(name == "observation_space" and "Box" in fact for name, fact in facts)
    is_off = {
        "observations": has_box and "prepare." not in keys,
        "values": "layers of critic" in dict(facts) and "value_scale." not in keys,
    }
    if flags := " ".join(f"--policy.normalize-{name}" for name, off in is_off.items() if off):
        cause = f"The networks meet the task's raw units. Or else: {cause}"
        return cause, f"training anew with {flags}; {advice}"
    return cause, advice


def _more_exploration(log: Log) -> str:
    if log.named("schedule/epsilon"):
        return "a higher --epsilon-env-steps"
    if log.named("train/temperature"):
        return "--policy.target-entropy 0"
    if log.named("train/critic_loss"):
        return "--policy.exploration-noise 0.3"
    return "--policy.entropy-weight 0.01"


def _reward_range(log: Log) -> tuple[float, float] | None:
    """Of the task's rewards, unless a learned or added one is what the policy learns from."""
    low, high = log.values("rollout/reward_min"), log.values("rollout/reward_max")
    is_shaped = any(name.startswith(("reward/", "curiosity/")) for name in log.names)
    return (low.min(), high.max()) if len(low) and not is_shaped else None


def _constant_reward(log: Log, settings: Settings) -> Iterator[Finding]:
    if (ends := _reward_range(log)) is None or ends[0] != ends[1]:
        return
    # A constant reward still teaches, if it adds up to returns that differ.
    if (levels := log.training()) and pooled(levels).std > 1e-6 * abs(pooled(levels).mean):
        return
    yield Finding(
        "constant-reward",
        f"Every reward in {log.end:,} {log.unit} was {_number(ends[0])}, and no return differed.",
        "The agent has never reached what is rewarded, or the environment does not compute it.",
        "check the reward by hand; for a rare one, the recipe ppo-rnd or sac-her, or --curriculum",
    )


def _endless_episodes(log: Log, settings: Settings) -> Iterator[Finding]:
    x, episodes = log.series("env_episode")
    if len(x) and (since := x[episodes == episodes[-1]][0]) <= log.end / 2:
        span = log.end - since if episodes[-1] else log.end
        yield Finding(
            "endless-episodes",
            f"No episode ended in the last {span:,.0f} of {log.end:,} {log.unit}.",
            "The environment has no time limit, or one that is long beside the run.",
            "--env-kwargs max_episode_steps=1000, or a higher --max-env-steps",
        )


def _impossible_values(log: Log, settings: Settings) -> Iterator[Finding]:
    gamma = log.values("rollout/gamma")
    if (ends := _reward_range(log)) is None or not len(gamma) or gamma[-1] >= 1:
        return
    low, high = (x / (1 - gamma[-1]) for x in (min(ends[0], 0), max(ends[1], 0)))
    is_soft = bool(log.named("train/temperature"))  # then a value holds a bonus for entropy too
    slack = (high - low) * (0.5 if is_soft else 0.1)
    for name in log.named("train/q"):
        late = log.values(name, since=0.9)
        if len(late) and slack and not low - slack <= (q := np.median(late)) <= high + slack:
            cause = "The critic feeds on its own errors, or a bonus outweighs the rewards."
            yield Finding(
                "impossible-values",
                f"{name} is {_number(q)} late in the run. The rewards that were seen allow only "
                f"discounted returns from {_number(low)} to {_number(high)}.",
                *_unless_unscaled(
                    settings, cause, "a lower --policy.learning-rate or --policy.gamma"
                ),
            )


def _blind_critic(log: Log, settings: Settings) -> Iterator[Finding]:
    lengths = log.values("episode/length")
    if len(lengths) and lengths.max() <= 1:  # a bandit's actions need no critic
        return
    for name in log.named("train/explained_variance"):
        shares = log.values(name)
        # Once a task is solved there may be nothing left to explain, so its best stretch counts.
        if len(shares) >= LEAST_ROWS and (best := np.quantile(shares, 0.95)) < 0.05:
            cause = "The observation lacks what the reward depends on, or the reward is noise."
            advice = "--policy.gru-size 64 for a memory, or a lower --policy.gamma"
            yield Finding(
                "blind-critic",
                f"The critic explains nothing: {name} is below {max(best, 0.0) + 0.005:.2f} in "
                "nineteen rows of twenty.",
                *_unless_unscaled(settings, cause, advice),
            )


def _lost_entropy(log: Log, settings: Settings) -> Iterator[Finding]:
    if log.named("train/temperature"):  # which steers the entropy to a target
        return
    for name in (*log.named("train/entropy"), *log.named("train/entropy_loss")):
        x, entropy = log.series(name)
        entropy = -entropy if name.endswith("loss") else entropy
        # The first row may be a mean over the very updates in which it went.
        is_left = entropy > 0.02 * max(entropy[0], 0.7) if len(x) else np.ones(1, bool)
        if log.axis != "env_step" or is_left[-1] or not len(early := np.flatnonzero(~is_left)):
            continue
        # An easy task is solved soon, too. But then the return has risen.
        is_sudden = early[0] < 3 or _gainless(log, settings)
        if is_sudden and x[early[0]] <= log.end / 4:
            cause = "The policy became certain before it had tried the alternatives."
            advice = f"a lower --policy.learning-rate, or {_more_exploration(log)}"
            yield Finding(
                "lost-entropy",
                f"The policy's entropy ({name}) was down to {_number(entropy[early[0]])} after "
                f"{x[early[0]]:,.0f} of {log.end:,} {log.unit}, and is gone at the end.",
                *_unless_unscaled(settings, cause, advice),
            )


def _stuck_actions(log: Log, settings: Settings) -> Iterator[Finding]:
    names = [name for name in log.names if name.startswith("action_at_bound/")]
    late = {name.rpartition("/")[2]: log.values(name, since=0.75) for name in names}
    stuck = [
        f"element {k} is at its {'upper' if lean.mean() > 0 else 'lower'} bound in "
        f"{abs(lean.mean()):.0%} of the steps"
        for k, lean in late.items()
        if len(lean) and abs(lean.mean()) >= 0.9
    ]
    if stuck:
        cause = "The best action lies beyond that bound, or the actor has saturated."
        advice = "wider bounds in the action space, or a lower --policy.learning-rate"
        seen = f"In the run's last quarter, the action's {'; '.join(stuck)}."
        yield Finding("stuck-actions", seen, *_unless_unscaled(settings, cause, advice))


def _evaluations(log: Log, settings: Settings) -> list[Level]:
    """None, if they have too few episodes to show their own noise."""
    episodes = settings.get("eval_episodes", 10)
    return log.evaluations(episodes) if episodes >= _LEAST_EPISODES / 2 else []


def _stretches(log: Log) -> list[Level]:
    """The training returns in stretches of a tenth of the run, or longer if episodes are few."""
    if "eval/win" in log.names:
        return []  # a game's rivals improve too, so its training returns show no progress
    stretches: list[Level] = []
    part: list[Level] = []
    for level in reversed(log.training()):  # what is left over is at the start
        if part and part[0].at - level.at >= log.end / 10 and _has_enough(part):
            stretches, part = [pooled(part), *stretches], []
        part.append(level)
    return [pooled(part), *stretches] if _has_enough(part) else stretches


def _has_enough(levels: list[Level]) -> bool:
    return sum(level.episodes for level in levels) >= _LEAST_EPISODES


def _first(log: Log) -> Level:
    """The first ten training episodes or so, which are near to random play."""
    levels = log.training()
    enough = np.searchsorted(np.cumsum([level.episodes for level in levels]), _LEAST_EPISODES)
    return pooled(levels[: enough + 1])


def _collapse(log: Log, settings: Settings) -> Iterator[Finding]:
    evaluations, stretches = _evaluations(log, settings), _stretches(log)
    kind, levels = ("evaluation", evaluations) if len(evaluations) > 2 else ("training", stretches)
    if len(levels) <= 2:
        return
    start = _first(log) if stretches else levels[0]
    peak, last = max(levels, key=lambda level: level.mean), levels[-1]
    has_lost_half = peak.mean - last.mean > (peak.mean - start.mean) / 2
    if has_lost_half and peak.is_above(last, 3) and peak.is_above(start, 3):
        cause = "The updates stayed large after the task was learned, and noise undid it."
        advice = "a lower --policy.learning-rate or --decay-to"
        yield Finding(
            "collapse",
            f"The {kind} return peaked at {_number(peak.mean)} after {peak.at:,.0f} {log.unit}, "
            f"and ended at {_number(last.mean)}. It began at {_number(start.mean)}.",
            cause,
            advice + "; rlweave eval --best scores the peak's policy" * (kind == "evaluation"),
        )


def _gainless(log: Log, settings: Settings) -> bool:
    """Whether the run ends no better than it began, in training and in evaluation."""
    # An offline run has no score from before it learned, and nor has one that starts from another.
    if len(stretches := _stretches(log)) < 2 or settings.get("init_from", "None") != "None":
        return False
    first, evaluations = _first(log), _evaluations(log, settings)
    later = [stretches[-1], pooled(stretches[len(stretches) // 2 :])]
    has_risen = any(level.is_above(evaluations[0], 2) for level in evaluations[-1:])
    return not (has_risen or any(level.is_above(first, 2) for level in later))


def _no_gain(log: Log, settings: Settings) -> Iterator[Finding]:
    if not _gainless(log, settings) or any(_collapse(log, settings)):
        return
    seen = (
        f"The training return went from {_number(_first(log).mean)} to "
        f"{_number(_stretches(log)[-1].mean)} in {log.end:,} {log.unit}"
    )
    if len(scores := _evaluations(log, settings)) > 1:
        seen += (
            f", and the evaluations from {_number(scores[0].mean)} to {_number(scores[-1].mean)}"
        )
    cause = "The run is too short, or it has not explored enough."
    advice = f"a higher --max-env-steps, or {_more_exploration(log)}"
    kl = max((log.values(name).mean() for name in log.named("train/approx_kl")), default=0.01)
    if kl > 0.1 or any(_lost_entropy(log, settings)) or any(_impossible_values(log, settings)):
        cause, advice = "The updates are too large.", "a lower --policy.learning-rate"
    elif kl < 1e-5:
        cause, advice = "The updates hardly move the policy.", "a higher --policy.learning-rate"
    is_worse = _first(log).is_above(_stretches(log)[-1], 3)
    seen += ". It has clearly become worse." if is_worse else ". That is no gain beyond noise."
    yield Finding("no-gain", seen, *_unless_unscaled(settings, cause, advice))
