"""Reads logged transitions from `.npz` and HDF5 files, with our names or D4RL's."""

from pathlib import Path
from typing import Any

import numpy as np

from rlweave.framework.errors import ConfigError, import_extra
from rlweave.framework.files import read_file
from rlweave.framework.limits import require_room
from rlweave.framework.tree import map_leaves, unflatten

ENDINGS = (".npz", ".h5", ".hdf5", ".pt")  # the last is a dataset that a run has kept
_NAMES = {
    "obs": ("observations", "observation"),
    "action": ("actions",),
    "reward": ("rewards",),
    "next_obs": ("next_observations", "next_observation"),
    "terminated": ("terminals", "terminations"),
    "truncated": ("timeouts", "truncations"),
    "action_mask": (),
    "next_action_mask": (),
}
_READERS = {".csv": "read_csv", ".tsv": "read_table", ".xlsx": "read_excel"}
_READERS |= {".parquet": "read_parquet", ".feather": "read_feather", ".json": "read_json"}
_FROM_A_TABLE = """{path} is a table, whose columns only you can name. Load it like this:

    import pandas as pd
    import rlweave
    from rlweave.data import dataset_from_arrays

    log = pd.{reader}({path!r})
    dataset = dataset_from_arrays(
        obs=log[["x", "y"]], action=log["action"], reward=log["reward"],
        next_obs=log[["next_x", "next_y"]], terminated=log["terminated"],
    )
    rlweave.train("iql", dataset=dataset)"""


def refuse_table(path: Path) -> None:
    if path.is_file() and (reader := _READERS.get(path.suffix.lower())):
        raise ConfigError(_FROM_A_TABLE.format(path=str(path), reader=reader))


def read_arrays(path: Path) -> dict[str, Any]:
    """The file's content, for `from_data`."""
    if path.suffix.lower() == ".pt":
        return read_file(path, "dataset")
    if path.suffix.lower() == ".npz":
        with np.load(path) as archive:
            return _read(archive, {x.filename[:-4]: x.file_size for x in archive.zip.infolist()})
    h5py, sizes = import_extra("h5py", "minari", "an HDF5 dataset"), {}

    def note(name: str, item: Any) -> None:
        # The other kinds would read other files of this machine.
        if isinstance(item, h5py.Dataset) and not (item.is_virtual or item.external):
            sizes[name] = item.nbytes

    with h5py.File(path, "r") as file:
        file.visititems(note)
        return _read(file, sizes)


def _read(file: Any, sizes: dict[str, int]) -> dict[str, Any]:
    """A name such as `obs/camera` is a part of a Dict."""
    keys = _keys(sorted({name.partition("/")[0] for name in sizes}))
    paths = {
        name: (field, *name.split("/")[1:])
        for field, key in keys.items()
        for name in sizes
        if name.partition("/")[0] == key
    }
    require_room(3 * sum(sizes[name] for name in paths), "it", "the number of its rows")
    rows = unflatten((path, file[name][()]) for name, path in paths.items())
    return {"rows": rows if "next_obs" in rows else _with_next(rows), "spaces": [None, None]}


def _keys(present: list[str]) -> dict[str, str]:
    """The file's own key for each field."""
    keys: dict[str, str] = {}
    for field, others in _NAMES.items():
        if len(found := [key for key in (field, *others) if key in present]) > 1:
            raise ConfigError(f"it has both {found[0]} and {found[1]}; keep one")
        keys |= {field: found[0]} if found else {}
    if "terminated" not in keys and (done := {"done", "dones"} & set(present)):
        raise ConfigError(
            f"its {done.pop()} could mean that the task ended, or that time ran out; name it "
            "terminated or truncated, and store the other too"
        )
    is_d4rl = (keys.get("obs"), keys.get("truncated")) == ("observations", "timeouts")
    for field in ("obs", "action", "reward", "terminated", *["next_obs"] * (not is_d4rl)):
        if field not in keys:
            raise ConfigError(
                f"it has no {field} or {_NAMES[field][0]}, but {', '.join(present) or 'nothing'}; "
                "add that array, or rename it"
            )
    return keys


def _with_next(rows: dict[str, Any]) -> dict[str, Any]:
    """D4RL's older files are in order, and lack what came after an episode's last step."""
    is_end = rows["terminated"].reshape(-1) != 0
    is_cut = (rows["truncated"].reshape(-1) != 0) & ~is_end
    is_cut[-1] = not is_end[-1]
    following = np.minimum(np.arange(len(is_end)) + ~is_end, len(is_end) - 1)
    rows |= {"next_obs": map_leaves(lambda x: x[following], rows["obs"])}
    rows["truncated"] = np.roll(is_cut, -1) & ~is_end  # the step before becomes the last
    return map_leaves(lambda x: x[~is_cut], rows)
