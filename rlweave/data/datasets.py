"""Reading datasets from disk, above all Minari's. Only `download_dataset` reaches the network."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Space

from rlweave.data.array_files import ENDINGS, read_arrays, refuse_table
from rlweave.data.arrays import as_data, from_data
from rlweave.data.dataset_buffer import DatasetBuffer
from rlweave.data.dataset_spaces import read_spaces
from rlweave.data.demonstrations import Demonstrations, checked_episodes, naming
from rlweave.data.fields import flags
from rlweave.envs.spaces import Codec
from rlweave.framework.errors import CheckpointError, ConfigError, MissingExtraError, import_extra
from rlweave.framework.limits import require_room
from rlweave.framework.options import check, check_flag
from rlweave.framework.tree import map_leaves

FORMAT_VERSION = 1
_SCORES = tuple[float, ...]
FORMAT_KEY, METADATA, MASK = "rlweave_format", "metadata.json", "action_mask"
_REMOTE = re.compile(r"^\w+://[^/]+/")  # as in hf://farama-minari/mujoco/hopper/medium-v0


def import_minari() -> Any:
    for module in ("h5py", "PIL"):
        import_extra(module, "minari", "a dataset")
    return import_extra("minari", "minari", "a dataset")


def read_metadata(data: Path) -> dict[str, Any]:
    # Minari would read it in the locale's encoding, and fail on a byte order mark.
    return json.loads((data / METADATA).read_bytes())


def minari_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def find_dataset(name: str | os.PathLike[str]) -> Path:
    """A file of arrays, or a Minari dataset's folder, given that, a part of it, or its id."""
    path = Path(os.path.expanduser(_REMOTE.sub("", os.fspath(name))))
    inner = path.parent if path.is_file() else path
    for data in (path / "data", inner, minari_root() / path / "data"):
        if (data / METADATA).is_file() and data.resolve().name == "data":
            return data.resolve().parent
    if path.is_file() and path.suffix.lower() in ENDINGS:
        return path.absolute()
    refuse_table(path)
    raise ConfigError(
        f"there is no Minari dataset at {name}, nor one of that id in {minari_root()}; give a "
        f"folder that holds data/{METADATA}, such as one that `rlweave demos` wrote, or an "
        ".npz or HDF5 file, or fetch an id with --download"
    )


def download_dataset(name: str, /) -> Path:
    """Have Minari fetch the dataset of this id into its store, unless it is there. Its folder."""
    with suppress(ConfigError):
        return find_dataset(name)
    minari = import_minari()
    try:
        minari.download_dataset(name)
    except ImportError as error:
        raise MissingExtraError(f"downloading {name}: {error}") from error
    except Exception as error:  # each remote has errors of its own
        raise ConfigError(
            f"cannot download {name} ({type(error).__name__}: {error}); check the connection, and "
            "the id by `minari list remote`"
        ) from error
    return find_dataset(name)


def _is_arrays(source: Any) -> bool:
    return isinstance(source, DatasetBuffer) or find_dataset(source).is_file()


def dataset_metadata(name: str | os.PathLike[str], /) -> dict[str, Any]:
    """What Minari's metadata.json holds. Arrays have none."""
    if _is_arrays(name):
        return {}
    data = find_dataset(name) / "data"
    with _explained(name):
        return dict(read_metadata(data))


class _Stored(NamedTuple):
    spaces: tuple[Space, Space]
    episodes: Iterator[dict[str, Any]]  # read as they are asked for
    ranks: list[float] | None
    metadata: dict[str, Any]
    storage: Any


def longest_episode(name: str | os.PathLike[str], /) -> int:
    """Its steps, by the episodes' own metadata."""
    with _opened(name) as stored:
        facts = stored.storage.get_episode_metadata(range(stored.metadata["total_episodes"]))
        return max((int(each.get("total_steps", 0)) for each in facts), default=0)


def is_ours(metadata: Mapping[str, Any]) -> bool:
    return FORMAT_KEY in metadata


def load_demonstrations(
    name: str | os.PathLike[str] | DatasetBuffer, /, *, spaces: tuple[Space, Space] | None = None
) -> Demonstrations:
    """Read a dataset as whole episodes. Ours have their own ranks; any other is ranked by return.

    `name` and `spaces` are as for `load_dataset`.
    """
    if isinstance(name, DatasetBuffer) or _is_arrays(name):
        data = load_dataset(name, spaces=spaces)
        data.require_whole_episodes("a ranking")
        rows, stops = data.transitions(), data.lengths.cumsum()
        parts = map(itemgetter, map(slice, stops - data.lengths, stops))
        episodes = [map_leaves(part, rows) for part in parts]
        return Demonstrations(data.observation_space, data.action_space, episodes, ranks=data.ranks)
    with _opened(name) as stored:
        return Demonstrations(*stored.spaces, list(stored.episodes), ranks=stored.ranks)


def load_dataset(
    name: str | os.PathLike[str] | DatasetBuffer,
    /,
    *,
    spaces: tuple[Space, Space] | None = None,
    n_step: int = 1,
    seed: int = 0,
) -> DatasetBuffer:
    """Read a dataset as a buffer to sample from.

    Args:
        name: A local Minari dataset's folder or id, an `.npz` or HDF5 file, or another buffer.
        spaces: The observation space and the action space, for arrays that state none.
        n_step: Rewards in each sampled target.
        seed: Seeds the sampling.
    """
    if isinstance(name, DatasetBuffer):
        return from_data(as_data(name), spaces, n_step=n_step, seed=seed)
    if _is_arrays(name):
        with _explained(name):
            return from_data(read_arrays(find_dataset(name)), spaces, n_step=n_step, seed=seed)
    with _opened(name) as (spaces, episodes, ranks, metadata, _):
        scores = metadata.get("ref_min_score"), metadata.get("ref_max_score")
        return DatasetBuffer(
            *spaces,
            checked_episodes(episodes, *spaces),
            rows=metadata["total_steps"] + metadata["total_episodes"],
            ranks=ranks,
            reference_scores=None if None in scores else check("its scores", scores, _SCORES),
            n_step=n_step,
            seed=seed,
        )


@contextmanager
def _opened(name: str | os.PathLike[str]) -> Iterator[_Stored]:
    data = find_dataset(name) / "data"
    import_minari()
    with _explained(name):
        metadata = read_metadata(data)
        version = metadata.get(FORMAT_KEY)
        if version is not None and version > FORMAT_VERSION:
            raise ConfigError(
                f"it has format {version}, and this rlweave reads up to format {FORMAT_VERSION}; "
                "upgrade rlweave"
            )
        spaces, numbers = read_spaces(metadata), range(metadata["total_episodes"])
        codecs = Codec(spaces[0]), Codec(spaces[1], is_action=True)
        step = sum(leaf.size * leaf.dtype.itemsize for codec in codecs for leaf in codec.leaves)
        require_room(step * metadata.get("total_steps", 0), "it", "the number of its episodes")
        # Minari's `load_dataset` makes folders in the user's home, and without spaces
        # `MinariStorage.read` would call whatever the metadata names.
        storage = import_module("minari.dataset._storages").get_minari_storage
        is_jpeg = check_flag("jpeg_encoding", metadata.get("jpeg_encoding", True))
        stored = storage(metadata["data_format"])(data, *spaces, jpeg_encoding=is_jpeg)
        episodes = _all_transitions(stored.get_episodes(numbers), *codecs)
        ranks = version and [facts.get("rank") for facts in stored.get_episode_metadata(numbers)]
        if ranks and None in ranks:
            raise ConfigError(f"episode {ranks.index(None)} has no rank; add one to its metadata")
        yield _Stored(spaces, episodes, ranks, metadata, stored)


@contextmanager
def _explained(name: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (ConfigError, ImportError) as error:  # Minari names what its Arrow formats need
        kind = ConfigError if isinstance(error, ConfigError) else MissingExtraError
        raise kind(f"the dataset {name}: {error}") from error
    except MemoryError:
        raise
    except Exception as error:  # damage can surface in JSON, in HDF5 or in Minari's assertions
        raise CheckpointError(
            f"cannot read the dataset {name} ({type(error).__name__}: {error}); it is cut off or "
            "damaged, so copy or record it again"
        ) from error


def _all_transitions(episodes: Iterable[Any], *codecs: Codec) -> Iterator[dict[str, Any]]:
    for number, episode in enumerate(episodes):
        with naming(number):
            transitions = _transitions(episode, *codecs)
        yield transitions


def _transitions(episode: dict[str, Any], observations: Codec, actions: Codec) -> dict[str, Any]:
    steps = len(episode["rewards"])
    seen = observations.to_tree(observations.read(episode["observations"], (steps + 1,)))
    transitions = {
        "obs": map_leaves(itemgetter(slice(-1)), seen),
        "action": actions.to_tree(actions.read(episode["actions"], (steps,))),
        "reward": np.array(episode["rewards"], np.float32).reshape(steps),
        "next_obs": map_leaves(itemgetter(slice(1, None)), seen),
        "terminated": flags("terminations", episode["terminations"]).reshape(steps),
        "truncated": flags("truncations", episode["truncations"]).reshape(steps),
    }
    mask = (episode.get("infos") or {}).get(MASK, ())
    if np.shape(mask) == (steps + 1, actions.choice_sizes.sum()):
        mask = flags(MASK, mask)
        transitions |= {"action_mask": mask[:-1], "next_action_mask": mask[1:]}
    return transitions
