"""Plays runs of one game against each other."""

import itertools
from collections.abc import Sequence
from typing import Any

from rlweave.framework import ConfigError, OnlineRLContext
from rlweave.framework.batch import as_arrays
from rlweave.middleware import evaluator
from rlweave.middleware.evaluate import EVAL_SEED_OFFSET
from rlweave.runs.comparison.entries import Entry, Playing, entry_of, opened_folders
from rlweave.runs.comparison.tables import aligned, printable
from rlweave.runs.plots.curves import named_runs
from rlweave.runs.saved_policy import policy_and_design
from rlweave.runs.scoring import scoring_env

_RULES = ("env", "env_kwargs", "wrappers", "groups", "agent_index", "world_state", "mask_key")
_OUTCOMES = {"wins": 1, "draws": 0, "losses": -1}


def play(dirs: Sequence[Any], playing: Playing) -> list[dict[str, Any]]:
    """One match for each pair of runs, from the first one's side."""
    opened = opened_folders(dirs)
    entries = [entry_of(x, playing, opened) for runs in named_runs(dirs).values() for x in runs]
    entries.sort(key=lambda entry: entry.run.folder)
    if len(entries) < 2 or playing.episodes < 2:
        raise ConfigError("--games needs two or more runs of one game, and two or more games")
    for (one, other), name in itertools.product(itertools.pairwise(entries), _RULES):
        if (ours := getattr(one.config, name)) != (theirs := getattr(other.config, name)):
            raise ConfigError(
                f"{one.run.folder} has {name} {ours!r}, and {other.run.folder} has {theirs!r}; "
                "only runs that see one game alike can play each other"
            )
    return [_match(*pair, playing) for pair in itertools.combinations(entries, 2)]


def _match(one: Entry, other: Entry, playing: Playing) -> dict[str, Any]:
    """Each has a seat alone in half of the games, so equals score a half with any number of seats.

    Both sample their moves, or a game without chance would be the same each time.
    """
    from scipy import stats

    pair, games = [policy_and_design(x.opened)[0] for x in (one, other)], playing.episodes
    outcomes, returns = [], []
    for k, count in enumerate((games - games // 2, games // 2)):
        with scoring_env(one.config, count, (3 + playing.seed) * EVAL_SEED_OFFSET + k) as env:
            rules: Any = {"episodes": count, "deterministic": False, "chooses_best": False}
            evaluator(pair[k], env, opponent=pair[1 - k], **rules)(ctx := OnlineRLContext())
        outcomes += (as_arrays(ctx.eval_output)["outcomes"] * (-1) ** k).tolist()
        returns.append(ctx.eval_value)
    record = {name: outcomes.count(sign) for name, sign in _OUTCOMES.items()}
    points = record["wins"] + record["draws"] / 2
    # Jeffreys' interval. Draws only lessen the spread, so with many it errs on the wide side.
    low, high = stats.beta.interval(0.95, points + 0.5, games - points + 0.5)
    interval = [min(float(low), points / games), max(float(high), points / games)]
    names = {"run": str(one.run.folder), "against": str(other.run.folder)}
    return names | record | {"score": points / games, "interval": interval, "returns": returns}


def text(matches: list[dict[str, Any]], games: int) -> str:
    rows = [["run", "against", *_OUTCOMES, "score", "95% interval", "mean returns"]]
    rows += [
        [
            *(printable(x[name]) for name in ("run", "against")),
            *(f"{x[name]:,}" for name in _OUTCOMES),
            f"{x['score']:.3f}",
            "{:.3f} to {:.3f}".format(*x["interval"]),
            "{:.3g} and {:.3g}".format(*x["returns"]),
        ]
        for x in matches
    ]
    title = f"{games:,} games for each pair, from each seat in turn; a draw scores a half"
    return f"{title}\n\n{aligned(rows, 'llrrrrrr')}\n"
