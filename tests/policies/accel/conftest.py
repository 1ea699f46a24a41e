"""Without the `accel` package, these tests are left out and all others must pass."""

from tests.policies.cases import HAS_ACCEL

collect_ignore_glob = [] if HAS_ACCEL else ["test_*.py"]
