import runpy
from pathlib import Path

import pytest

from rlweave import load_policy
from tests.runs import assert_same_run, differences

SOURCE = (Path(__file__).parents[2] / "examples" / "self_play.py").read_text()


def played(steps, folder):
    assert SOURCE.count("16_000") == 1
    Path("example.py").write_text(
        SOURCE.replace("16_000", str(steps)).replace("runs/self-play", folder)
    )
    return runpy.run_path("example.py")


def test_the_pool_of_rivals_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = played(1_920, "whole")
    pool = names["task"].objects["pool"].weights
    assert len(pool) == 3 and differences(pool[0], pool[2])
    assert any(not differences(x, names["team"]["rival"].policy.weights()) for x in pool)
    played(960, "parts")
    played(1_920, "parts")
    assert_same_run(Path("whole"), Path("parts"))
    assert not differences(load_policy("whole", group="learner").weights(), pool[2])


@pytest.mark.slow
def test_it_learns_to_beat_random_bids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert played(16_000, "run")["ctx"].best_eval_value > 2  # a draw is 0, and the best reply is 4
