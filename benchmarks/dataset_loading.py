"""The time and memory that a million transitions take to load: python benchmarks/dataset_loading.py

They have HalfCheetah's spaces, in 1,000 episodes. The file is in the system's cache. Needs Linux.
"""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import minari  # noqa: F401  (so that importing it is not measured)
import numpy as np
from gymnasium.spaces import Box

from rlweave.data import Demonstrations, dataset_from_arrays, load_dataset, save_demonstrations


def write(folder: str) -> None:
    rng, no = np.random.default_rng(0), np.zeros(1000, bool)
    seen, action = rng.normal(size=(1001, 17)), rng.uniform(-1, 1, (1000, 6))
    episode = {"obs": seen[:-1], "next_obs": seen[1:], "action": action, "reward": action[:, 0]}
    episode |= {"terminated": no, "truncated": np.arange(1000) == 999}
    spaces = Box(-np.inf, np.inf, (17,), np.float64), Box(-1, 1, (6,))
    save_demonstrations(Demonstrations(*spaces, [episode] * 1000), folder)


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (writer := multiprocessing.Process(target=write, args=(folder,))).start()
        writer.join()
        before, start = megabytes("VmRSS"), time.process_time()
        data = load_dataset(folder)
        seconds, peak = time.process_time() - start, megabytes("VmHWM") - before
        on_disk = Path(folder, "data", "main_data.hdf5").stat().st_size / 1e6
    own = len(data) * (8 * 17 + 4 * (6 + 1) + 2) / 1e6
    print(f"{len(data):,} transitions: {on_disk:.0f} MB on disk, and {own:.0f} MB as bare arrays")
    print(f"loading took {seconds:.1f} s of processor time, and {peak:.0f} MB at its peak")
    order = np.random.default_rng(0).permutation(len(data))
    rows = {name: x[order] for name, x in data.transitions().items()}
    for name in ("obs", "next_obs"):
        rows[name][:, 0] += order // 1000  # so that no two episodes are the same
    start = time.process_time()
    found = len(dataset_from_arrays(**rows).lengths)
    print(f"as shuffled arrays, {time.process_time() - start:.1f} s to find {found:,} episodes")
