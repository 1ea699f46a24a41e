import json
import runpy
from pathlib import Path

import pytest

import rlweave
from rlweave.framework.checkpoints import read_last_checkpoint

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def last_row(folder):
    return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])


def require_quickstart_files(steps):
    assert last_row("runs/sac")["env_step"] == steps
    for pattern in ("log.txt", "tensorboard/events.*", "checkpoints/iteration-*.pt"):
        assert any(path.stat().st_size for path in Path("runs/sac").glob(pattern)), pattern
    assert rlweave.load_policy("runs/sac").act([1.0, 0.0, 0.0]).shape == (1,)


def test_quickstart_for_a_few_steps():
    source = (EXAMPLES / "quickstart.py").read_text()
    assert source.count("max_env_steps=20_000") == 1
    Path("short.py").write_text(source.replace("max_env_steps=20_000", "max_env_steps=272"))
    # The buffer holds a batch after 256 steps; from then on each 8 steps bring 8 updates.
    assert runpy.run_path("short.py")["ctx"].train_iter == 24
    require_quickstart_files(272)


@pytest.mark.slow
def test_quickstart():
    assert runpy.run_path(str(EXAMPLES / "quickstart.py"))["ctx"].best_eval_value > -300
    require_quickstart_files(20_000)


def test_custom_pipeline(capsys):
    names = runpy.run_path(str(EXAMPLES / "custom_pipeline.py"))
    assert names["ctx"].best_eval_value > 50  # random actions get about 22
    assert "novelty_bonus" in capsys.readouterr().out
    assert last_row("runs/custom")["novelty/cells"] > 1
    visits = names["task"].objects["novelty"].visits
    assert sum(visits.values()) == 8_192
    assert read_last_checkpoint("runs/custom")["objects"]["novelty"] == {"visits": visits}


def test_plain_loop():
    names = runpy.run_path(str(EXAMPLES / "plain_loop.py"))
    assert names["ctx"].env_episode == 60
    assert names["best"] > 100


def test_the_unit_tests_of_a_users_middleware():
    names = runpy.run_path(str(EXAMPLES / "test_my_middleware.py"))
    tests = [test for name, test in names.items() if name.startswith("test_")]
    assert len(tests) == 3
    for test in tests:
        test()
