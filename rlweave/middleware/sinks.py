"""Other places to send the logger's rows."""

import os
import re
import uuid
from pathlib import Path
from typing import Any

from rlweave.framework.errors import ConfigError, import_extra
from rlweave.framework.files import replacing
from rlweave.middleware.logfiles import axis_of, step_of

WANDB_ID = "wandb-id.txt"  # the run's id and, after a space, its next free step


class _WandbSink:
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        self._wandb = import_extra("wandb", "wandb", "logging to Weights & Biases")
        self._folder, self._options = folder, options
        self._run: Any = None
        self._id, self._free_step = "", 0

    def __call__(self, row: dict[str, float]) -> None:
        if self._run is None:
            self._run = self._start()
            if self._run.resumed:
                self._free_step = max(self._free_step, self._run.step)
            self._run.define_metric("*", step_metric=axis_of(row))
        # W&B keeps one row a step, and drops any for an earlier one. So each row gets a step of
        # its own, and the charts follow the row's count.
        step = max(step_of(row), self._free_step)
        self._run.log(row, step=step, commit=True)
        self._free_step = step + 1

    def _start(self) -> Any:
        marker = self._folder / WANDB_ID
        text = marker.read_text("utf-8-sig", "replace") if marker.is_file() else ""
        if known := re.fullmatch(r"([\w-]+)(?: (\d+))?", text.strip()):
            self._id, self._free_step = known[1], int(known[2] or 0)
        else:
            self._id, self._free_step = uuid.uuid4().hex[:16], 0
            self._mark()
        defaults = {"id": self._id, "name": self._folder.name, "dir": self._folder}
        try:
            return self._wandb.init(
                **{**defaults, "resume": "allow", "reinit": "create_new", **self._options}
            )
        except self._wandb.Error as error:
            raise ConfigError(
                f"Weights & Biases did not start ({error}); check the project's name, and run "
                "`wandb login` or set WANDB_MODE=offline"
            ) from error

    def _mark(self) -> None:
        with replacing(self._folder / WANDB_ID) as file:
            file.write(f"{self._id} {self._free_step}".encode())

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()
            self._run = None
            if (self._folder / WANDB_ID).exists():  # offline, W&B does not know where it was
                self._mark()


def wandb_sink(folder: str | os.PathLike[str], **options: Any) -> _WandbSink:
    """A sink for `logger(folder, sinks=[…])`. `options` go to `wandb.init`.

    The run's id is kept in the folder, so a resumed run goes on in the same place.
    """
    return _WandbSink(Path(folder), options)
