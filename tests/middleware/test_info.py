"""A collector's `log_info`."""

import functools
import re

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from rlweave import OnlineRLContext, Task
from rlweave.envs import make_env
from rlweave.framework import ConfigError, RlweaveWarning
from rlweave.middleware import collector
from rlweave.testing import FakePolicy
from tests.envs.windy import Windy


def vector(mode):
    return make_env(SyncVectorEnv([functools.partial(Windy, 3), Windy], autoreset_mode=mode))


class Still(FakePolicy):
    def collect(self, obs, **keywords):
        return np.zeros((len(obs), 1), np.float32), {}


def collected(env, steps, iterations=1, **options):
    with Task(OnlineRLContext()).use(collector(Still(), env, steps=steps, **options)) as task:
        return task.run(max_iterations=iterations)


def means(ctx):
    return {
        k: (x.n, pytest.approx(x.mean)) for k, x in ctx.metrics.summary().items() if "info" in k
    }


@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_nested_and_final_entries_are_logged_and_not_kept(workers):
    ctx = collected(make_env(Windy, 2, workers=workers), 7, log_info=["terms.time", "result"])
    assert means(ctx) == {
        "info/terms.time": (14, 18 / 7),
        "final_info/terms.time": (2, 5),
        **{f"{kind}/result.steps": (2, 5) for kind in ("info", "final_info")},
        **{f"{kind}/result.pair": (4, 2) for kind in ("info", "final_info")},
    }
    assert "info" not in ctx.trajectories


@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_logs_only_what_each_environment_gave_in_a_real_step(mode):
    ctx = collected(vector(mode), 5, log_info=["terms", "result.steps"], info_keys=["terms.bonus"])
    times = [1, 2, 3, 4, 5, 1, 2, 3, 1] + [2] * (mode != "NextStep")
    assert means(ctx) == {
        "info/terms.time": (len(times), np.mean(times)),
        "info/terms.bonus": (times.count(2), 7),
        "final_info/terms.time": (2, 4),
        "info/result.steps": (2, 4),
        "final_info/result.steps": (2, 4),
    }
    assert np.nansum(ctx.arrays("trajectories")["info"]["terms.bonus"]) == 7 * times.count(2)


@pytest.mark.parametrize("make", [lambda: make_env(Windy, 2), lambda: vector("SameStep")])
@pytest.mark.parametrize(("iterations", "episodes"), [(1, "2"), (30, "2[01]")])
def test_a_key_that_never_appears_is_reported_once_with_those_that_did(make, iterations, episodes):
    with pytest.warns(RlweaveWarning) as caught:
        collected(make(), 5, iterations, log_info=["terms.tim", "result.steps"])
    (warning,) = caught
    names = "name, result.pair, result.steps, terms.bonus, terms.time"
    assert re.search(f"no 'terms.tim' so far, after {episodes} .*: {names}$", str(warning.message))


def test_text_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"info\['name'\] is 'windy'"):
        collected(make_env(Windy), 1, log_info="name")
