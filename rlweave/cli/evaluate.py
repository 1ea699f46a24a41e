"""`rlweave eval`."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlweave.cli.flags import RUN, TRUST, flags_of, keywords_for, parse
from rlweave.framework import tune_process
from rlweave.framework.metrics import score_text
from rlweave.runs import (
    Run,
)

_JSON = bool, False, "Print one JSON object."
EvalFlags = flags_of(Run.evaluate, dir=RUN, trust_code=TRUST, json=_JSON)


def main(arguments: Sequence[str]) -> None:
    flags = parse(EvalFlags, "eval", arguments)
    tune_process()
    scores = Run(flags.dir, flags.trust_code).evaluate(**keywords_for(Run.evaluate, flags))
    print(json.dumps(scores) if flags.json else _text(scores))


def _text(scores: dict[str, Any]) -> str:
    returns, groups = scores["returns"], scores.get("groups", {})
    episodes = f"{len(returns):,} episode{'s' * (len(returns) > 1)}"
    lines = [
        f"mean return {_spread(returns)} over {episodes} (from {score_text(min(returns))} to "
        f"{score_text(max(returns))}; mean length {np.mean(scores['lengths']):.0f})"
        + (f"; success rate {scores['success_rate']:.3f}" if "success_rate" in scores else "")
    ]
    if "outcomes" in scores:
        seats, outcomes = np.array(scores["seats"]), np.array(scores["outcomes"])
        lines.append(f"against the opponent: {_record(outcomes)}")
        lines += [f"  from seat {k + 1}: {_record(outcomes[seats == k])}" for k in np.unique(seats)]
    if len(groups) > 1:
        lines += [f"  {name}: {_spread(own['returns'])}" for name, own in groups.items()]
    if "design" in scores:
        lines.append(f"on the design [{', '.join(f'{x:.4g}' for x in scores['design'])}]")
    return "\n".join(lines)


def _record(outcomes: np.ndarray) -> str:
    return "won {:,}, drew {:,}, lost {:,}".format(*((outcomes == x).sum() for x in (1, 0, -1)))


def _spread(returns: list[float]) -> str:
    return f"{score_text(float(np.mean(returns)))} ± {score_text(float(np.std(returns)))}"
