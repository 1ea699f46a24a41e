"""Where a run folder keeps its checkpoints and policies, and who may write there."""

import itertools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlweave.framework.errors import CheckpointError, RlweaveWarning
from rlweave.framework.files import DamagedFileError, read_file

# Only these names are ours. A copy under any other is the user's, and is never read or deleted.
NUMBERED = f"iteration-{'[0-9]' * 10}.pt"
PARTS = NUMBERED.replace(".pt", ".learner-[1-9]*.pt")
SUPERSEDED = "superseded"
RESCUED = "rescued"  # the policy of a run that failed between two checkpoints


def checkpoint_path(folder: Path, iteration: int) -> Path:
    return folder / "checkpoints" / f"iteration-{iteration:010}.pt"


def part_path(checkpoint: Path, rank: int) -> Path:
    """The first learner's state is the checkpoint itself, and each other's lies beside it."""
    return checkpoint.with_suffix(f".learner-{rank}.pt") if rank else checkpoint


def list_parts(folder: Path) -> list[Path]:
    return [x for x in (folder / "checkpoints").glob(PARTS) if x.stem.rpartition("-")[2].isdigit()]


def policy_path(folder: Path, name: str) -> Path:
    return folder / "policies" / f"{name}.pt"


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((folder / "checkpoints").glob(NUMBERED))


def list_snapshots(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((folder / "policies").glob(NUMBERED))


def iteration_of(path: Path) -> int:
    """Of a checkpoint, a part of one, or a snapshot."""
    return int(path.name.partition(".")[0].removeprefix("iteration-"))


def superseded_path(path: Path) -> Path:
    """A free name for a file that a resumed run would otherwise replace."""
    tags = ("" if number == 1 else f".{number}" for number in itertools.count(1))
    names = (path.with_name(f"{path.stem}{tag}.{SUPERSEDED}") for tag in tags)
    return next(name for name in names if not os.path.lexists(name))


def read_last_checkpoint(
    path: str | os.PathLike[str], *, missing_ok: bool = False
) -> dict[str, Any] | None:
    """Read a checkpoint file, or a run folder's newest one that is not damaged."""
    path = Path(path)
    files = [path] if path.is_file() else list_checkpoints(path)
    if not files and policy_path(path, "latest").exists():
        raise CheckpointError(
            f"{path} has a trained policy but no checkpoint, so its run cannot go on; put its "
            "checkpoints/ back, or train in another folder. The policy can still be loaded, "
            "evaluated and exported"
        )
    if not files and not missing_ok:
        raise CheckpointError(f"there is no checkpoint in {path}; give the folder of a saved run")
    while files:
        try:
            return read_file(files.pop(), "checkpoint")
        except DamagedFileError as error:
            if not files:
                raise
            warnings.warn(f"{error}; using the checkpoint before it", RlweaveWarning, stacklevel=3)
    return None


@contextmanager
def locked(folder: Path, part: str, *, patience: float = 0) -> Iterator[None]:
    """Be the only writer of one part of a run folder. The system frees a dead process's lock.

    `patience` is how many seconds to wait for another writer.
    """
    lock = FileLock(folder / f".{part}.lock", timeout=patience)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise CheckpointError(
            f"another run is writing to {folder}; wait for it to end, or choose another folder"
        ) from None
    except OSError as error:
        raise CheckpointError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def folder_taken(folder: Path) -> CheckpointError:
    return CheckpointError(
        f"{folder} holds another run; choose another folder, go on with that run by calling "
        "task.resume(folder) first, or pass overwrite=True to delete it"
    )
