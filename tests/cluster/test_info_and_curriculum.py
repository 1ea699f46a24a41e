"""`info_keys` and a curriculum, on Ray workers."""

import pytest

from rlweave.framework import RlweaveWarning
from rlweave.recipes import RECIPES
from tests.envs.windy import WINDY
from tests.runs import assert_same_run, logged, tiny_config


@pytest.mark.slow
def test_workers_follow_a_curriculum_log_info_and_resume_exactly(local_ray, tmp_path):
    config = tiny_config("ppo", WINDY, workers=1, log_env_steps=1, curriculum={"wind": [1, 4]})
    config = config.merged({"curriculum_env_steps": 78, "info_keys": ["result.steps", "absent"]})

    def run(name, *totals):
        for total in totals:
            with (
                RECIPES["ppo"].build(config, tmp_path / name) as task,
                pytest.warns(RlweaveWarning, match="no 'absent' so far.*result.steps") as caught,
            ):
                task.resume(tmp_path / name, missing_ok=True).run(max_env_steps=total)
            assert [each.category for each in caught].count(RlweaveWarning) == 1
        return tmp_path / name

    assert_same_run(whole := run("whole", 130), run("halves", 52, 130))
    rows = logged(whole)
    assert [row["episode/return_max"] for row in rows] == [5, 10, 15, 20, 20]
    assert {row["final_info/result.steps"] for row in rows} == {5}
