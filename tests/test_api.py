"""A program written against a release keeps working."""

import pytest

from tests.api import breaks, promised, signature, surface


def test_nothing_that_is_promised_has_gone_and_nothing_is_public_by_accident():
    now = surface()
    assert breaks(promised(), now) == []
    assert now == promised(), "if the additions are meant for good, run python -m tests.api"


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0, **rest: 0, []),
        (lambda a, b=1, **rest: 0, ["f no longer takes c"]),
        (lambda a, b=1, *, c=2: 0, ["f no longer takes **"]),
        (lambda a, *, b=1, c=2, **rest: 0, ["f no longer takes b in place 1"]),
        (lambda a, /, b=1, *, c=2, **rest: 0, ["f no longer takes a"]),
        (lambda a, d=0, b=1, *, c=2, **rest: 0, ["f no longer takes b in place 1"]),
        (lambda a, b, *, c=2, **rest: 0, ["f now needs b"]),
    ],
)
def test_a_change_is_a_break_only_if_an_old_call_could_fail(later, expected):
    before = {"f": signature(lambda a, b=1, *, c=2, **rest: 0)}
    assert breaks(before, {"f": signature(later)}) == expected


def test_a_removed_name_or_flag_is_a_break():
    before = {"f": "", "rlweave eval": "(*, --best=, --json=)"}
    assert breaks(before, {"rlweave eval": "(*, --json=)"}) == [
        "f is gone",
        "rlweave eval no longer takes --best",
    ]
