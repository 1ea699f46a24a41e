"""Self-play at PettingZoo's tic-tac-toe, Connect Four and Leduc Hold'em, with no search.

Run it as `python -m benchmarks.games`. Leduc needs the `rlcard` package. Stop it at any time, and
the same command goes on. The functions here also serve as `--opponent benchmarks.games:minimax`.
"""

import argparse
import copy
import functools
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

import rlweave

GAMES = {  # each one's opponents, and its seeds
    "tictactoe_v3": (("random", "benchmarks.games:minimax"), (0, 1, 2)),
    "connect_four_v3": (("random", "benchmarks.games:win_or_block"), (0,)),
    "leduc_holdem_v4": (("random",), (0,)),
}
EPISODES = 2_000
_LINES = [(k, k + 1, k + 2) for k in (0, 3, 6)] + [(k, k + 3, k + 6) for k in range(3)]
_LINES += [(0, 4, 8), (2, 4, 6)]


def _has_line(squares: frozenset[int]) -> bool:
    return any(squares.issuperset(line) for line in _LINES)


@functools.cache
def _value(mine: frozenset[int], theirs: frozenset[int]) -> int:
    """Of a position at tic-tac-toe, to the player who is to move."""
    if _has_line(theirs):
        return -1
    return max((-_value(theirs, mine | {x}) for x in {*range(9)} - mine - theirs), default=0)


def minimax(obs: Any, rng: np.random.Generator) -> int:
    """Any one of the perfect moves at tic-tac-toe."""
    mine, theirs = (frozenset(np.flatnonzero(obs["observation"][..., k]).tolist()) for k in (0, 1))
    values = {x: -_value(theirs, mine | {x}) for x in np.flatnonzero(obs["action_mask"]).tolist()}
    return rng.choice([x for x, value in values.items() if value == max(values.values())])


def _completes_four(own: np.ndarray, row: int, column: int) -> bool:
    def run(down: int, right: int) -> int:
        cells = [(row + k * down, column + k * right) for k in (1, 2, 3)]
        return [*(0 <= r < 6 and 0 <= c < 7 and bool(own[r, c]) for r, c in cells), False].index(
            False
        )

    return any(run(r, c) + run(-r, -c) >= 3 for r, c in ((0, 1), (1, 0), (1, 1), (1, -1)))


def win_or_block(obs: Any, rng: np.random.Generator) -> int:
    """At Connect Four, it takes a win, or else blocks a loss, or else moves at random."""
    board, legal = obs["observation"], np.flatnonzero(obs["action_mask"]).tolist()
    rows = 5 - board.sum((0, 2))
    for side in (0, 1):
        if urgent := [x for x in legal if _completes_four(board[..., side], rows[x], x)]:
            return rng.choice(urgent)
    return rng.choice(legal)


def losing_lines(policy: Any) -> tuple[int, int]:
    """Of all the games of tic-tac-toe that any opponent could play against it: lost, and all."""
    from pettingzoo.classic import tictactoe_v3

    def count(game: Any, seat: str) -> np.ndarray:
        obs, _, is_over, _, _ = game.last()
        if is_over:
            return np.array([game.rewards[seat] < 0, 1])
        is_ours, total = game.agent_selection == seat, np.zeros(2, int)
        for move in [policy.act(obs)] if is_ours else np.flatnonzero(obs["action_mask"]):
            (after := copy.deepcopy(game)).step(move)
            total += count(after, seat)
        return total

    (game := tictactoe_v3.raw_env()).reset()
    lost, games = sum(count(game, seat) for seat in game.agents)
    return int(lost), int(games)


def result(game: str, seed: int, root: Path) -> dict[str, Any]:
    folder = root / f"{game}-{seed}"
    if not (file := folder.with_suffix(".json")).exists():
        began, env = time.process_time(), f"pettingzoo/pettingzoo.classic.{game}"
        if (folder / "checkpoints").is_dir():
            (run := rlweave.open_run(folder)).resume(quiet=True)
        else:
            run = rlweave.train(
                "ppo", env=env, seed=seed, run_dir=folder, quiet=True, overwrite=True
            )
        found = {"minutes": (time.process_time() - began) / 60, "steps": run.config.max_env_steps}
        found["scores"] = {x: run.evaluate(episodes=EPISODES, opponent=x) for x in GAMES[game][0]}
        if game.startswith("tictactoe"):
            found["losing_lines"] = losing_lines(rlweave.load_policy(folder))
        file.write_text(json.dumps(found))
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=[*GAMES], help=", ".join(GAMES))
    parser.add_argument("--folder", type=Path, default=Path("runs/games"))
    given = parser.parse_args()
    rlweave.tune_process()
    for game in given.games:
        for seed in GAMES[game][1]:
            found = result(game, seed, given.folder)
            print(
                f"{game}, seed {seed}: {found['steps']:,} moves in {found['minutes']:.1f} minutes"
            )
            for opponent, x in found["scores"].items():
                record = f"won {x['wins']}, drew {x['draws']}, lost {x['losses']}"
                error = 1.96 * x["std_return"] / EPISODES**0.5
                print(
                    f"  against {opponent}: {record}; return {x['mean_return']:.3f} ± {error:.3f}"
                )
            if "losing_lines" in found:
                print("  it loses {} of all {} possible games".format(*found["losing_lines"]))


if __name__ == "__main__":
    main()
