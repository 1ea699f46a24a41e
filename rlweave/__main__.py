"""`python -m rlweave` is the `rlweave` command."""

from rlweave.cli import main

raise SystemExit(main())
