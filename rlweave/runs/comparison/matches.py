"""Plays runs of one game against each other."""

import itertools
from collections.abc import Sequence
from typing import Any

from rlweave.framework import ConfigError, OnlineRLContext
from rlweave.framework.batch import as_arrays
from rlweave.middleware import evaluator
from rlweave.middleware.evaluate import EVAL_SEED_OFFSET
from rlweave.runs.comparison.entries import Entry, Playing, gather
from rlweave.runs.comparison.tables import aligned, printable
from rlweave.runs.saved_policy import policy_and_design
from rlweave.runs.scoring import scoring_env

_OUTCOMES = {"wins": 1, "draws": 0, "losses": -1}


def play(dirs: Sequence[Any], playing: Playing) -> list[dict[str, Any]]:
    """One match for each pair of runs, from the first one's side."""
    groups, _ = gather(dirs, playing)
    entries = [x for group in groups.values() for task in group.values() for x in task]
    games = {repr((x.config.env, sorted(x.config.env_kwargs.items()))) for x in entries}
    if len(entries) < 2 or len(games) > 1:
        raise ConfigError("--games needs two or more runs of one game, with the same env_kwargs")
    entries.sort(key=lambda entry: entry.run.folder)
    return [_match(*pair, playing) for pair in itertools.combinations(entries, 2)]


def _match(one: Entry, other: Entry, playing: Playing) -> dict[str, Any]:
    """Both sample their moves, or a game without chance would be the same each time."""
    from scipy import stats

    policy, opponent = (policy_and_design(entry.opened)[0] for entry in (one, other))
    games, ctx = playing.episodes, OnlineRLContext()
    with scoring_env(one.config, games, (3 + playing.seed) * EVAL_SEED_OFFSET) as env:
        rules: Any = {"episodes": games, "deterministic": False, "chooses_best": False}
        evaluator(policy, env, opponent=opponent, **rules)(ctx)
    outcomes = as_arrays(ctx.eval_output)["outcomes"]
    record = {name: int((outcomes == sign).sum()) for name, sign in _OUTCOMES.items()}
    points = record["wins"] + record["draws"] / 2
    # Jeffreys' interval. Draws only lessen the spread, so with many it errs on the wide side.
    low, high = stats.beta.interval(0.95, points + 0.5, games - points + 0.5)
    interval = [min(float(low), points / games), max(float(high), points / games)]
    names = {"run": str(one.run.folder), "against": str(other.run.folder)}
    return (
        names
        | record
        | {"score": points / games, "interval": interval, "mean_return": ctx.eval_value}
    )


def text(matches: list[dict[str, Any]], games: int) -> str:
    rows = [["run", "against", *_OUTCOMES, "score", "95% interval", "mean return"]]
    rows += [
        [
            *(printable(x[name]) for name in ("run", "against")),
            *(f"{x[name]:,}" for name in _OUTCOMES),
            f"{x['score']:.3f}",
            "{:.3f} to {:.3f}".format(*x["interval"]),
            f"{x['mean_return']:.3g}",
        ]
        for x in matches
    ]
    title = f"{games:,} games for each pair, from each seat in turn; a draw scores a half"
    return f"{title}\n\n{aligned(rows, 'llrrrrrr')}\n"
