"""Scores a policy on environments of its own."""

import functools
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch

from rlweave.envs import EnvManager, Step
from rlweave.envs.values import info_flags
from rlweave.framework import ConfigError, Middleware, RlweaveWarning, middleware
from rlweave.framework.batch import as_arrays, as_batch, as_dict
from rlweave.framework.devices import widened
from rlweave.framework.limits import require_room
from rlweave.framework.options import Count, Fraction, check
from rlweave.framework.tree import flatten
from rlweave.middleware.collect import choose, follower, require_same_spaces
from rlweave.middleware.opponents import Opponent, require_game
from rlweave.policies.core.loading import take_snapshot

EVAL_SEED_OFFSET = 1_000_000  # far from the seeds that people train with
USUAL_CUT_OFF = 30_000  # steps
_SUCCESS_KEYS = ("is_success", "success")  # the first that an episode ends with counts
_READ_PERIOD = 50  # steps of a simulator between two looks at whether all have finished
_TRIAL_GAMES = 16  # of random play, which show whether the players compete
_Played: TypeAlias = dict[Any, np.ndarray]  # by name, a value for each episode
_EPISODE_BYTES, _ROUND_BYTES = 64, 512  # of the results
# Only a warning, because an environment may give the key on success alone.
_NO_SUCCESS = (
    "no evaluation episode ended with info['is_success'] or info['success']; if the environment "
    "never gives one, stop_success cannot be reached, so use stop_value"
)
_REPEATS = (
    "the environments ignore their seeds and repeat their starts, so only {} distinct episodes "
    "were scored; for more, evaluate in more environments (--eval-envs)"
)


def evaluator(
    policy: Any,
    env: EnvManager | None,
    *,
    episodes: int = 10,
    stop_value: float | None = None,
    stop_success: float | None = None,
    deterministic: bool = True,
    max_episode_steps: int = USUAL_CUT_OFF,
    name: str | None = None,
    chooses_best: bool | None = None,
    group: str | None = None,
    opponent: Any = None,
) -> Middleware:
    """Play `episodes` episodes, from the same seeds each time, and leave training untouched.

    The environments play equal shares, so short episodes do not crowd out long ones. Where
    an episode's last `info` has "is_success" or "success", the rate of success is reported too.

    For a tensor simulator that cannot be built twice, `env` is the training one, or `None` for it.

    Args:
        stop_value: Stop the run once the mean return reaches this.
        stop_success: Stop the run once the rate of success reaches this.
        deterministic: Take the best action; if false, explore as in training.
        max_episode_steps: Cut off an episode that is still going, with a warning. The default
            gives way to a longer time limit of the environment's own.
        name: For a further evaluator: prefixes its metrics, in place of "eval".
        chooses_best: Whether its scores choose the best policy; by default, if it has no name.
        group: With several agents, the group whose return is the score; by default all agents'.
        opponent: In a game, who plays the other seats while the policy takes each in turn:
            "random", a policy, its folder, or a function as for a `Team`. Wins, draws and losses
            are then logged too. With "self" the policy plays all seats. The default is "random"
            where the players compete, and "self" where they do not or a `group` is given.
    """
    if env is not None:
        require_same_spaces(policy, env)
    episodes = checked_episodes(episodes, env.num_worlds if env else 1)
    if group not in (None, *(groups := env.groups if env else ())):
        raise ConfigError(f"there is no group {group!r}; this environment has {[*groups]}")
    deterministic = check("deterministic", deterministic, bool)
    stop_value = check("stop_value", stop_value, float | None)
    stop_success = check("stop_success", stop_success, Fraction | None)
    limit = check("max_episode_steps", max_episode_steps, Count)
    evaluating = getattr(policy, "evaluating", lambda seed: nullcontext())
    chooses_best = (
        name is None if chooses_best is None else check("chooses_best", chooses_best, bool)
    )

    is_named, is_open = opponent not in (None, "self"), opponent is None and group is None
    if is_named:
        require_game(env, "an opponent")
        if group is not None:
            raise ConfigError("against an opponent the score is the policy's own; leave out group")
    game: Any = env
    rival = Opponent(opponent, game) if is_named else None
    chance = Opponent("random", game) if is_open and len(getattr(env, "seats", ())) > 1 else None

    def play(env: EnvManager, player: Any, count: int, rival: Opponent | None) -> _Played:
        if env.steps_taken:
            raise ConfigError(
                "the evaluator would reset environments that are in use; give it its own make_env"
            )
        most = max(limit, env.step_limit or 0) if limit == USUAL_CUT_OFF else limit
        rounds, is_repeat = [], _repeat_finder()
        try:
            with (
                evaluating(env.seed),
                env.scoring(),
                rival.playing(env.seed) if rival else nullcontext(),
            ):
                env.place(player)
                for number, first in enumerate(range(0, count, env.num_worlds)):
                    env.reset(episode=number)
                    start, rules = env.obs, (count - first, deterministic, most)
                    if rival:
                        played = _play_against(player, env, rival, first, *rules)
                    else:
                        played = (_play_on_device if env.device else _play)(player, env, *rules)
                    if not env.groups and is_repeat(start, played):
                        break
                    rounds.append(played)
                return {key: np.concatenate([x[key] for x in rounds]) for key in rounds[0]}
        finally:
            env.forget()

    @functools.cache
    def compete() -> bool:
        with warnings.catch_warnings(action="ignore", category=RlweaveWarning):  # of a cut-off
            trial = play(game, None, _TRIAL_GAMES, chance)
        return _compete(trial, takes_turns=game.takes_turns)

    def scored(env: EnvManager) -> _Played:
        if chance and compete():
            return play(env, policy, episodes, chance)
        played = play(env, policy, episodes, rival)
        is_constant = chance and not played["totals"].any() and _differ(played)
        return play(env, policy, episodes, chance) if is_constant else played

    @middleware(
        writes=("eval_value", "eval_output.*", "best_eval_value", "best_policy", "metrics"),
        uses={"policy": policy, f"{name or 'eval'}_env": env},
        detail=f"episodes={episodes}",
    )
    def evaluator(ctx: Any) -> None:
        ctx.metrics.settle()  # a policy that has diverged is reported as such
        if (training := _borrowed(env, ctx._env if ctx.data_device else None)) is None:
            played = scored(env)  # type: ignore[arg-type]
        elif training.may_be_borrowed:
            with training.borrowed_for_evaluation(training.seed + EVAL_SEED_OFFSET):
                played = scored(training)
        else:
            return
        returns, lengths, successes = (played[x] for x in ("returns", "lengths", "successes"))
        by_group = {each: played["group", each] for each in groups}  # NaN where it never played
        returns = returns if group is None else np.nan_to_num(by_group[group])  # 0 if absent
        ctx.eval_value = float(returns.mean())
        output: dict[str, Any] = {"returns": returns, "lengths": lengths}
        output |= {"group_returns": by_group} if by_group else {}
        for each, own in by_group.items():
            ctx.metrics.add(f"{each}/{name or 'eval'}/return", own[~np.isnan(own)])
        if "outcomes" in played:
            output |= {"outcomes": played["outcomes"], "seats": played["seats"]}
            for outcome, sign in (("win", 1), ("draw", 0), ("loss", -1)):
                ctx.metrics.add(f"{name or 'eval'}/{outcome}", (played["outcomes"] == sign) * 1.0)
        if not np.isnan(successes).all():  # some environments give the key only on success
            output["successes"] = successes > 0
            ctx.metrics.add(f"{name or 'eval'}/success", output["successes"].astype(float))
        elif stop_success is not None:
            warnings.warn(_NO_SUCCESS, RlweaveWarning, stacklevel=1)
        ctx.eval_output = as_batch(output)
        ctx.metrics.add(f"{name or 'eval'}/return", returns)
        ctx.metrics.add(f"{name or 'eval'}/length", lengths)
        if chooses_best and ctx.eval_value >= ctx.best_eval_value:
            # Taken now: by the time it is saved, a later middleware may have trained it.
            snapshot, ctx.best_eval_value = take_snapshot(policy), ctx.eval_value
            ctx.best_policy = snapshot and snapshot | {"eval_value": ctx.eval_value}
        if stop_value is not None and ctx.eval_value >= stop_value:
            ctx.stop()
        if stop_success is not None and (successes > 0).mean() >= stop_success:
            ctx.stop()

    return evaluator


def _borrowed(env: Any, training: Any) -> Any:
    """The tensor manager that training uses, if the evaluation must take place in it."""
    if env is None and training is None:
        raise ConfigError("only a tensor simulator is evaluated in place; pass a make_env as env")
    if env is None or training is None or env.device is None:
        return training if env is None else None
    return training if env.simulator.base is training.simulator.base else None


def checked_episodes(episodes: Any, num_envs: int) -> int:
    count = check("episodes", episodes, Count)
    nbytes = count * _EPISODE_BYTES + count // num_envs * _ROUND_BYTES
    require_room(nbytes, "an evaluation", {"its episodes (--eval-episodes, --episodes)": count})
    return count


def _successes(info: dict[str, np.ndarray], rows: np.ndarray) -> np.ndarray:
    found = np.full(len(rows), np.nan)
    for key in _SUCCESS_KEYS:
        if (unknown := np.isnan(found)).any():
            found[unknown] = info_flags(key, info[key][rows[unknown]])
    return found


def _repeat_finder() -> Callable[[Any, _Played], bool]:
    """Tells a round that is the first one again, from starts that were drawn once for all time."""
    first: list[np.ndarray] = []

    def is_repeat(obs: Any, played: _Played) -> bool:
        scores = played["returns"], played["lengths"]
        starts = [*flatten(as_arrays(obs)).values()]
        if not first:
            first.extend([*starts, *scores])
            return False
        pairs = zip(first, [*starts, *scores], strict=True)
        is_same = all(np.array_equal(then[: len(now)], now) for then, now in pairs)
        if is_same := is_same and any((x != x[:1]).any() for x in starts):
            warnings.warn(_REPEATS.format(len(starts[0])), RlweaveWarning, stacklevel=1)
        return is_same

    return is_repeat


def _seat_returns(played: _Played) -> np.ndarray:
    """[episode, seat], with NaN for a seat that took no part."""
    return np.stack([x for key, x in played.items() if key[0] == "seat"], 1)


def _differ(played: _Played) -> bool:
    seats = _seat_returns(played)
    return bool((np.fmax.reduce(seats, 1) > np.fmin.reduce(seats, 1)).any())


def _compete(trial: _Played, *, takes_turns: bool) -> bool:
    """Players who take turns do, unless they share rewards. Others do if their total is fixed."""
    if takes_turns:
        return _differ(trial) or not trial["is_rewarded"].any()
    seats = np.nan_to_num(_seat_returns(trial))
    return np.ptp(trial["totals"]) <= 1e-5 * np.ptp(seats, axis=0).max() > 0


def _play_against(policy: Any, env: Any, rival: Opponent, first: int, *rules: Any) -> _Played:
    """The outcome is 1 where the policy's return beats all other seats', and 0 where it ties."""
    seat = (first + np.arange(env.num_worlds)) % len(env.seats)
    rival.begin()
    with env.seated(seat) as to_act:

        def act(action: Any) -> Step:
            rows = to_act() if policy is not None else np.ones(env.num_envs, bool)
            step = env.step(rival.instead(action, rows), info_keys=_SUCCESS_KEYS)
            rival.follow(step)
            return step

        played = _play(policy, env, *rules, act=act)
    others, seat = _seat_returns(played), seat[: len(played["returns"])]
    others[np.arange(len(seat)), seat] = np.nan
    lead = played["returns"] - np.nan_to_num(np.fmax.reduce(others, 1))
    return played | {"seats": seat, "outcomes": np.sign(lead)}


def _play(
    policy: Any, env: EnvManager, most: int, deterministic: bool, limit: int, *, act: Any = None
) -> _Played:
    """An episode in each of the first `most` worlds. With no policy, `act` chooses all actions."""
    if hasattr(policy, "reset"):
        policy.reset(np.ones(env.num_envs, bool))
    act, follow = act or functools.partial(env.step, info_keys=_SUCCESS_KEYS), follower(policy, env)
    playing, is_rewarded = np.arange(env.num_worlds) < most, np.zeros(env.num_worlds, bool)
    returns, lengths = np.zeros(env.num_worlds), np.zeros(env.num_worlds, np.int64)
    successes, sums = np.full(env.num_worlds, np.nan), dict[Any, np.ndarray]()
    for _ in range(limit):
        chosen = policy is not None and choose(policy, env, {"deterministic": deterministic})
        step = act(as_arrays(chosen[1]) if chosen else None)
        if follow:
            follow(step)
        world = step.worlds or step.transition
        returns += world["reward"] * playing
        is_rewarded |= (world["reward"] != 0) & playing
        lengths += world["valid"] & playing
        for key, so_far in world.get("sums", {}).items():
            sums[key] = np.where(playing, so_far, sums.get(key, np.nan))
        if step.ended is not None and step.returns is not None:
            # One that a worker's failure has cut short gives way to the next.
            is_counted = (playing & world["valid"])[step.ended]
            counted, cut = step.ended[is_counted], step.ended[playing[step.ended] & ~is_counted]
            returns[counted] = step.returns[is_counted]  # summed in float64
            successes[counted] = _successes(world["info"], counted)
            returns[cut], lengths[cut], playing[counted] = 0, 0, False
            if not playing.any():
                break
    else:
        _warn_of_cut(limit)
    played = {"returns": returns, "lengths": lengths, "successes": successes, **sums}
    return {key: x[:most] for key, x in (played | {"is_rewarded": is_rewarded}).items()}


def _play_on_device(policy: Any, env: Any, most: int, deterministic: bool, limit: int) -> _Played:
    """The same for a tensor simulator. One that has no `reset` ends its running episodes first."""
    if hasattr(policy, "reset"):
        policy.reset(np.ones(env.num_envs, bool))
    follow = follower(policy, env)
    waiting = torch.arange(env.num_envs, device=env.device) < most
    playing, flags = torch.zeros_like(waiting), dict[str, torch.Tensor]()
    returns, lengths = widened(playing), playing.long()
    for count in range(1, limit + 1):
        _, action, _ = choose(policy, env, {"deterministic": deterministic})
        step = (whole := env.step(as_dict(action), info_keys=_SUCCESS_KEYS)).transition
        if follow:
            follow(whole)
        begins, ended = step["episode_step"] == 0, step["terminated"] | step["truncated"]
        begins &= count > 1 or env.has_new_episodes
        playing, waiting = playing | (waiting & begins), waiting & ~begins
        returns += step["reward"] * playing
        lengths += playing
        for key, given in step["info"].items():
            given = given.reshape(env.num_envs, -1)
            flags[key] = torch.where((playing & ended)[:, None], given, flags.get(key, torch.nan))
        playing &= ~ended
        if count in (env.step_limit, limit) or not count % _READ_PERIOD:
            env.report()  # it raises any fault
            if not (playing | waiting).any():
                break
    else:
        _warn_of_cut(limit)
    successes = _successes(as_arrays(flags), np.arange(env.num_envs)[:most])
    return as_arrays({"returns": returns[:most], "lengths": lengths[:most], "successes": successes})


def _warn_of_cut(limit: int) -> None:
    message = f"an evaluation episode was cut off at {limit} steps; give it a time limit"
    warnings.warn(message, RlweaveWarning, stacklevel=3)
