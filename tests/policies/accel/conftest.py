"""Without the `accel` package, these tests are left out and all others must pass."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("rlweave.policies.accel") else ["test_*.py"]
