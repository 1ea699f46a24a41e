import pytest

from rlweave.framework import MissingExtraError
from rlweave.framework.errors import import_extra, suggest


def test_suggestions_ignore_case_and_dashes():
    known = ["FrameStackObservation", "safe-sac"]
    assert suggest("FrameStack", known) == "did you mean 'FrameStackObservation'?"
    assert suggest("SAFE_SAC", known) == "did you mean 'safe-sac'?"
    assert suggest("xyz", known) == "choose from FrameStackObservation, safe-sac"


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(MissingExtraError, match=r"filming needs.*pip install .*\[video\]"):
        import_extra("rlweave.absent", "video", "filming")
