"""Other places to send the logger's rows."""

import os
import uuid
from pathlib import Path
from typing import Any

from rlweave.framework.errors import ConfigError, import_extra
from rlweave.framework.files import replacing
from rlweave.middleware.logfiles import step_of


class _WandbSink:
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        self._wandb = import_extra("wandb", "wandb", "logging to Weights & Biases")
        self._folder, self._options = folder, options
        self._run: Any = None

    def __call__(self, row: dict[str, float]) -> None:
        if self._run is None:
            self._run = self._start()
        self._run.log(row, step=step_of(row))

    def _start(self) -> Any:
        marker = self._folder / "wandb-id.txt"
        if not marker.exists():
            with replacing(marker) as file:
                file.write(uuid.uuid4().hex[:16].encode())
        defaults = {"id": marker.read_text(), "name": self._folder.name, "dir": self._folder}
        try:
            return self._wandb.init(
                **{**defaults, "resume": "allow", "reinit": "create_new", **self._options}
            )
        except self._wandb.Error as error:
            raise ConfigError(
                f"Weights & Biases did not start ({error}); check the project's name, and run "
                "`wandb login` or set WANDB_MODE=offline"
            ) from error

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()
            self._run = None


def wandb_sink(folder: str | os.PathLike[str], **options: Any) -> _WandbSink:
    """A sink for `logger(folder, sinks=[…])`. `options` go to `wandb.init`.

    The run's id is kept in the folder, so a resumed run goes on in the same place.
    """
    return _WandbSink(Path(folder), options)
