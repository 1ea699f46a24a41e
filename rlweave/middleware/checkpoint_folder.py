"""Whose checkpoints and policies a folder holds, and how a run takes it over without a loss."""

import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlweave.framework.checkpoints import (
    RESCUED,
    checkpoint_path,
    folder_taken,
    iteration_of,
    list_checkpoints,
    list_parts,
    list_snapshots,
    policy_path,
    superseded_path,
)
from rlweave.framework.errors import CheckpointError
from rlweave.framework.files import DamagedFileError, read_file, replacing

RUN_ID = "run-id.txt"
_SHARING_SECONDS = 60.0  # NFS may take that long to show a new file


def holds_run(folder: Path, run_id: str, saved_at: int | None) -> bool:
    """Whether the folder is that of the run whose last checkpoint was at `saved_at`."""
    found = list_checkpoints(folder)
    if not found:
        return _is_marked(folder, run_id)
    if saved_at is None or (ours := checkpoint_path(folder, saved_at)) not in found:
        return False
    if _is_marked(folder, run_id):  # which saves reading a checkpoint that may be large
        return True
    with suppress(DamagedFileError):
        states = read_file(ours, "checkpoint")["objects"].values()
        return any(isinstance(state, dict) and state.get("run_id") == run_id for state in states)
    return False


def _is_marked(folder: Path, run_id: str) -> bool:
    return (folder / RUN_ID).is_file() and (folder / RUN_ID).read_bytes() == run_id.encode()


def require_seen(folder: Path, run_id: str) -> None:
    """For another learner than the one that has marked the folder."""
    deadline = time.monotonic() + _SHARING_SECONDS
    while not _is_marked(folder, run_id):
        if time.monotonic() > deadline:
            raise CheckpointError(
                f"{folder} on {socket.gethostname()} is not the first learner's; choose a folder "
                "on a file system that every machine mounts at the same path"
            )
        time.sleep(0.1)


def require_free(folder: Path, *, is_restart: bool) -> None:
    """A restart may find what its first attempt saved before it reached a checkpoint."""
    saved = [policy_path(folder, "latest")] if is_restart else _policies(folder)
    if list_checkpoints(folder) or any(path.exists() for path in saved):
        raise folder_taken(folder)


def claim(folder: Path, run_id: str, saved_at: int | None, *, clear: bool) -> float | None:
    """Mark the folder, and set aside what was saved after `saved_at`. `clear` deletes it all.

    A best.pt from after that moment stays in place, and its score is returned.
    """
    rescued = policy_path(folder, RESCUED)
    for path in (
        (*list_checkpoints(folder), *list_parts(folder), *_policies(folder), rescued)
        if clear
        else ()
    ):
        path.unlink(missing_ok=True)
    moment = -1 if saved_at is None else saved_at
    for path in (*list_checkpoints(folder), *list_parts(folder), *list_snapshots(folder)):
        if iteration_of(path) > moment:
            path.replace(superseded_path(path))
    # Copies, so that the folder has its policies even if this attempt saves none.
    later = {name: _saved_after(policy_path(folder, name), moment) for name in ("latest", "best")}
    for path in (policy_path(folder, name) for name, saved in later.items() if saved):
        with path.open("rb") as old, replacing(superseded_path(path)) as copy:
            shutil.copyfileobj(old, copy)
    for part in ("checkpoints", "policies"):
        for path in folder.glob(f"{part}/.*.pt.partial"):  # left by a kill during a save
            path.unlink()
    if not _is_marked(folder, run_id):
        with replacing(folder / RUN_ID) as file:
            file.write(run_id.encode())
    return later["best"].get("eval_value")


def _policies(folder: Path) -> list[Path]:
    return [*list_snapshots(folder), policy_path(folder, "latest"), policy_path(folder, "best")]


def _saved_after(path: Path, moment: int) -> dict[str, Any]:
    """What a policy file holds, if it is whole and later than that iteration."""
    with suppress(DamagedFileError):
        if path.is_file() and (saved := read_file(path, "policy")).get("iteration", 0) > moment:
            return saved
    return {}
