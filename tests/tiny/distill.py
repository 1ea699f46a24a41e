import atexit
import tempfile
from pathlib import Path

from rlweave.framework.files import write_file
from rlweave.policies import PPOPolicy, policy_for


def teacher_for(config):
    """The file of an untrained policy with a memory. It lasts as long as this process."""
    folder = tempfile.TemporaryDirectory(prefix="rlweave-tests-")
    atexit.register(folder.cleanup)
    with config.make_env(1) as env:
        policy = policy_for(env, PPOPolicy, hidden_sizes=(4,), gru_size=3, last_action=True)
    write_file(path := Path(folder.name, "teacher.pt"), "policy", policy.snapshot())
    return str(path)


def settings(env):
    return {}
