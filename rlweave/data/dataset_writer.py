"""Writing demonstrations as a Minari dataset."""

import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, Space, Tuple

from rlweave.data.dataset_spaces import stated_spaces
from rlweave.data.datasets import (
    FORMAT_KEY,
    FORMAT_VERSION,
    MASK,
    METADATA,
    import_minari,
    is_ours,
    minari_root,
    read_metadata,
)
from rlweave.data.demonstrations import Demonstrations, naming, require_unbroken
from rlweave.envs.spaces import Codec
from rlweave.framework.errors import CheckpointError, ConfigError
from rlweave.framework.options import check_flag
from rlweave.framework.tree import map_leaves


def require_room_for_dataset(folder: Path, overwrite: bool) -> None:
    """Refuse a place that is taken. Only a dataset of ours is ever replaced."""
    import_minari()
    data = folder / "data"
    for path in (folder, *folder.parents):
        if path.is_file():
            raise ConfigError(f"{path} is a file, so no dataset can go there; give a folder")
    if not data.exists():
        return
    may_replace = False
    with suppress(OSError, ValueError, TypeError):
        may_replace = is_ours(read_metadata(data))
    if not may_replace:
        raise ConfigError(f"{data} exists and rlweave did not write it; choose another folder")
    if not overwrite:
        raise ConfigError(f"{folder} holds a dataset; choose another folder, or ask to overwrite")


def save_demonstrations(
    demonstrations: Demonstrations,
    folder: str | os.PathLike[str],
    /,
    *,
    episode_metadata: Sequence[Mapping[str, float]] | None = None,
    env_spec: EnvSpec | None = None,
    overwrite: bool = False,
) -> None:
    """Write a Minari dataset, which appears whole or not at all.

    Args:
        episode_metadata: For each episode, numbers to store beside its `rank` and `return`.
        env_spec: For Minari's `recover_environment`.
        overwrite: Replace a dataset that rlweave wrote in this folder.
    """
    folder, overwrite = Path(folder).expanduser(), check_flag("overwrite", overwrite)
    require_room_for_dataset(folder, overwrite)
    _require_plain_keys(demonstrations.observation_space, demonstrations.action_space)
    for number, episode in enumerate(demonstrations.episodes):
        with naming(number):
            require_unbroken(episode)
    more = [{}] * len(demonstrations) if episode_metadata is None else episode_metadata
    if len(more) != len(demonstrations):
        raise ConfigError(f"episode_metadata needs {len(demonstrations)} entries, not {len(more)}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".data-", folder) as scratch:
            # Minari measures its files rightly only at an absolute path.
            new, old = (Path(scratch, name).absolute() for name in ("new", "old"))
            _write(demonstrations, new, _dataset_id(folder), more, env_spec)
            for path in new.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            if overwrite and (folder / "data").exists():
                (folder / "data").rename(old)
            new.rename(folder / "data")
    except (OSError, RuntimeError) as error:  # h5py reports some failed writes as the latter
        raise CheckpointError(
            f"cannot write {folder}: {error}; check the disk's free space and permissions"
        ) from error


def _require_plain_keys(*spaces: Space) -> None:
    """HDF5 takes a key for a path, and Minari could not read the result."""
    for space in spaces:
        if isinstance(space, Dict):
            if odd := [k for k in space if not isinstance(k, str) or "/" in k or k in ("", ".")]:
                raise ConfigError(
                    f"a dataset cannot hold the key {odd[0]!r}; rename it to text without a /"
                )
            _require_plain_keys(*space.values())
        elif isinstance(space, Tuple):
            _require_plain_keys(*space)


def _dataset_id(folder: Path) -> str:
    """Minari wants NAME-vN, and in its store the folder's path from there."""
    path, root = folder.resolve(), minari_root().resolve()
    name = path.relative_to(root).as_posix() if root in path.parents else path.name
    return re.sub(r"[^\w/-]", "-", name) + ("" if re.search(r".-v\d+$", name) else "-v0")


def _write(
    shown: Demonstrations, data: Path, dataset_id: str, more: Any, env_spec: EnvSpec | None
) -> None:
    minari, spaces = import_minari(), (shown.observation_space, shown.action_space)
    # Not `create_dataset_from_buffers`, which makes folders in the user's home. JPEG loses detail.
    storage = minari.dataset.minari_storage.MinariStorage.new(data, *spaces, jpeg_encoding=False)
    about = {"dataset_id": dataset_id, "minari_version": minari.__version__}
    if env_spec is not None:
        with suppress(TypeError, ValueError):  # one that holds a function has no JSON form
            about["env_spec"] = env_spec.to_json()
    storage.update_metadata({**about, FORMAT_KEY: FORMAT_VERSION})
    (data / METADATA).write_text(json.dumps(read_metadata(data) | stated_spaces(*spaces)))
    storage.update_episodes(
        minari.data_collector.EpisodeBuffer(
            observations=_nested(spaces[0], map_leaves(_with_last, e["obs"], e["next_obs"])),
            actions=_nested(spaces[1], e["action"]),
            rewards=e["reward"].astype(float),
            terminations=e["terminated"],
            truncations=e["truncated"],
            infos={MASK: _with_last(e[MASK], e["next_action_mask"])}
            if "next_action_mask" in e
            else {},
        )
        for e in shown.episodes
    )
    storage.update_episode_metadata(
        {**more[k], "rank": shown.ranks[k], "return": shown.returns[k]} for k in range(len(shown))
    )


def _with_last(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    return np.concatenate([obs, next_obs[-1:]])


def _nested(space: Any, tree: Any) -> Any:
    """In the space's own dicts, tuples and dtypes."""
    codec = Codec(space)
    pairs = zip(codec.from_tree(tree), codec.leaves, strict=True)
    return codec.nest([array.astype(leaf.space.dtype) for array, leaf in pairs])
