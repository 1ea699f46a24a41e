"""Rainbow, PQN, TQC and CrossQ keep a simulator's data on its device."""

import pytest
from torch.testing import assert_close

from rlweave.middleware import logger
from tests.policies.test_baselines import KINDS
from tests.tensor.far import FAR, far_device, same_noise  # noqa: F401
from tests.tensor.pipelines import build
from tests.tensor.reads import HostReads
from tests.tensor.test_both_paths import bundled

pytestmark = [
    pytest.mark.parametrize("name", ["rainbow", "c51", "pqn", "tqc", "crossq"]),
    pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter"),
]


def pipeline(name, device="cpu", **sizes):
    env = bundled("sac" if name in ("tqc", "crossq") else "dqn", device=device)
    options = {"normalize_observations": True, "n_step": 3, "prioritized": True}
    return build("ppo" if name == "pqn" else "sac", env, kind=KINDS[name][0], **options, **sizes)


def test_host_reads_do_not_grow_with_the_steps_or_the_updates(name, tmp_path):
    counts = []
    for steps, updates in ((12, 3), (36, 6)):
        run = pipeline(name, steps=steps, updates=updates)
        run.task.use(logger(tmp_path / str(steps), env_steps=1, console=False)).run(
            max_iterations=1
        )
        with HostReads() as reads:
            run.task.run(max_iterations=2)
        counts.append(reads.counts)
    assert counts[0] == counts[1] and counts[0].total() <= 8


@pytest.mark.usefixtures("same_noise")
def test_it_trains_on_another_device_as_on_the_cpu(name):
    def weights(device):
        run = pipeline(name, device, updates=3)
        assert run.task.run(max_iterations=2).train_iter >= 6
        return {key: x.cpu() for key, x in run.policy.named_parameters()}

    with far_device():
        far = weights(FAR)
    assert_close(far, weights("cpu"), atol=1e-4, rtol=1e-4)
