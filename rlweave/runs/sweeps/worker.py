"""The process of a local sweep's run: `python -m rlweave.runs.sweeps.worker RUN ANSWER GIVEN`."""

import json
import os
import sys
import threading
from pathlib import Path


def _end_with_the_sweep(pipe: int) -> None:
    """Its pipe closes even at `kill -9`. A run that went on would hold its folder's lock."""
    os.read(pipe, 1)
    os._exit(1)


def main(folder: Path, answer: Path, given: Path) -> None:
    threading.Thread(target=_end_with_the_sweep, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    from rlweave.framework.files import replacing
    from rlweave.runs.sweeps.run import advance  # late, as it takes seconds

    result = advance(folder, 1, given=given.read_bytes())
    with replacing(answer) as file:
        file.write(json.dumps(result).encode())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
