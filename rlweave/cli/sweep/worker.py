"""The process of one run of a local sweep: `python -m rlweave.cli.sweep.worker RUN ANSWER`."""

import json
import os
import sys
import threading
from pathlib import Path


def _end_with_the_sweep(pipe: int) -> None:
    """Its pipe closes even at `kill -9`. A run that went on would hold its folder's lock."""
    os.read(pipe, 1)
    os._exit(1)


def main(folder: Path, answer: Path) -> None:
    threading.Thread(target=_end_with_the_sweep, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    from rlweave.cli.sweep.run import advance  # late, as it takes seconds
    from rlweave.framework.files import replacing

    result = advance(folder, 1)
    with replacing(answer) as file:
        file.write(json.dumps(result).encode())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
