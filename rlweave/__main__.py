"""`python -m rlweave` is the `rlweave` command."""

import os
import sys

# Python puts the working directory first, and that may be a run folder from anyone.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():
    del sys.path[0]

from rlweave.cli import main

raise SystemExit(main())
