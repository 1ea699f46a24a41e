"""The test file that `rlweave new` writes."""

from rlweave.recipes import Recipe
from rlweave.recipes.config.offline import DatasetOptions

_FILE = '''\
"""Quick checks of {name}.py. Run them with: pytest test_{name}.py"""

import torch
from rlweave import {from_rlweave}
{imports}

from {name} import {names}

tune_process()  # one thread, on which small networks are fastest


def config_for_tests({folder}):
{recording}\
    config = recipe.config(env=recipe.example_env{updates}{dataset})
    return config.merged({{"eval_episodes": 1, "policy": {{"hidden_sizes": (16,)}}}})


def train(config, folder, iterations):
    """Start the run in this folder, or resume it. Returns its updates so far."""
    with recipe.build(config, folder) as task:
        task.resume(folder, missing_ok=True)
        return task.run(max_iterations=iterations).train_iter


def test_it_trains_and_resumes_exactly(tmp_path):
    config = config_for_tests({argument})
    with recipe.build(config, tmp_path / "parts") as task:
        ctx = task.run(max_train_iters=4)
    assert train(config, tmp_path / "parts", ctx.iteration + 2) > ctx.train_iter
    train(config, tmp_path / "whole", ctx.iteration + 2)
    parts, whole = (load_policy(tmp_path / run).weights() for run in ("parts", "whole"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
'''

_LEARNS = """

def test_it_learns_to_act_on_what_it_sees():
    def small(*spaces):
        return {policy}(*spaces, hidden_sizes=(16,), learning_rate=0.003)

    # Without `probes`, it checks values, discounting and time limits too.
    assert check_policy(small, probes=[ObservedAction]).passed
"""

_RECORDING = '''\
    """With a dataset of a few episodes, which an untrained policy plays."""
    ctx = OnlineRLContext()
    with make_env(recipe.example_env) as env:
        spaces = env.observation_space, env.action_space
        collector(PGPolicy(*spaces), env, episodes=4)(ctx)
    save_demonstrations(Demonstrations(*spaces, ctx.episodes, ranks=range(4)), folder)
'''

_FOR_RECORDING = """\
from rlweave.data import Demonstrations, save_demonstrations
from rlweave.envs import make_env
from rlweave.middleware import collector
from rlweave.policies import PGPolicy"""


def tests_of(name: str, recipe: Recipe, policy: type) -> str:
    """The probes need a policy that learns from its own play, so one for datasets gets none."""
    updates = ", updates=2" * hasattr(recipe.config, "updates")
    if issubclass(recipe.config, DatasetOptions):
        return _FILE.format(
            name=name,
            updates=updates,
            from_rlweave="OnlineRLContext, load_policy, tune_process",
            imports=_FOR_RECORDING,
            names="recipe",
            folder="folder",
            recording=_RECORDING,
            dataset=", dataset=str(folder)",
            argument='tmp_path / "dataset"',
        )
    return (_FILE + _LEARNS).format(
        name=name,
        updates=updates,
        from_rlweave="load_policy, tune_process",
        imports="from rlweave.testing import ObservedAction, check_policy",
        names=f"{policy.__name__}, recipe",
        policy=policy.__name__,
        **dict.fromkeys(("folder", "recording", "dataset", "argument"), ""),
    )
