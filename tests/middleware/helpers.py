"""Scripted environments and hand-made data for the middleware's tests."""

import numpy as np

from rlweave.envs import make_env
from rlweave.framework import as_batch
from rlweave.testing import ScriptedEnv


def scripted(*scripts, **options):
    """A manager with one environment for each list of rewards."""
    envs = iter([ScriptedEnv(rewards, **options) for rewards in scripts])
    return make_env(lambda: next(envs), len(scripts))


def batch(**fields):
    """A Batch of the given lists; floats become float32."""
    arrays = {name: np.array(values) for name, values in fields.items()}
    return as_batch({k: v.astype("f") if v.dtype == float else v for k, v in arrays.items()})


def by_env(tensor):
    """A field [time, env] as one list for each environment."""
    return tensor.reshape(tensor.shape[:2]).T.tolist()
