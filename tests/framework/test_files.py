import errno
import math

import numpy as np
import pytest
import torch

from rlweave import Batch
from rlweave.framework import CheckpointError, RlweaveWarning, as_batch, as_dict
from rlweave.framework.checkpoints import checkpoint_path, locked, read_last_checkpoint
from rlweave.framework.files import (
    FORMAT_VERSION,
    DamagedFileError,
    read_file,
    replacing,
    write_file,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.pt"


def round_trip(path, value):
    write_file(path, "thing", value)
    return read_file(path, "thing")


def test_plain_data_comes_back_as_it_was(path):
    value = {
        "scalars": [None, True, -math.inf, "é\n", b"", b"\xff", 2**128, -(2**3000)],
        ("a", 1): (1, [2, (3,)]),
        "tag": {"__rlweave__": "array"},
        "numpy": np.float32(1.5),
    }
    assert repr(round_trip(path, value)) == repr(value)


def test_numpy_keys_are_found_again(path):
    assert round_trip(path, {np.int64(3): 1, (np.int64(1), 2): 2}) == {3: 1, (1, 2): 2}


@pytest.mark.parametrize(
    "array",
    [
        np.arange(4, dtype=np.uint64)[::-1],
        np.arange(3, dtype=">i4"),
        np.broadcast_to(True, (2, 2)),
        np.zeros((0, 3), np.float16),
        np.array(2.0),
    ],
)
def test_arrays_come_back(path, array):
    expected = array.astype(array.dtype.newbyteorder("="))
    np.testing.assert_array_equal(round_trip(path, array), expected, strict=True)


def test_a_batch_comes_back_and_a_view_saves_only_itself(path):
    batch = round_trip(path, as_batch({"keys": {"x": torch.arange(100_000)[:2]}}))
    assert isinstance(batch, Batch)
    assert as_dict(batch)["keys"]["x"].tolist() == [0, 1]
    assert path.stat().st_size < 10_000


def test_an_object_is_refused_with_its_place(path):
    write_file(path, "thing", 1)
    with pytest.raises(CheckpointError, match=r"cannot save thing\['a'\]\[1\], a range"):
        write_file(path, "thing", {"a": [1, range(2)]})
    assert read_file(path, "thing") == 1


def test_a_pickled_object_is_not_loaded(path):
    torch.save({"format": 1, "kind": "thing", "content": path}, path)
    with pytest.raises(DamagedFileError):
        read_file(path, "thing")


def test_any_flipped_byte_is_harmless_or_reported(path):
    write_file(path, "thing", np.arange(4))
    whole, outcomes = path.read_bytes(), set()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        try:
            outcomes.add(tuple(read_file(path, "thing").tolist()))
        except DamagedFileError:
            outcomes.add("reported")
    assert outcomes == {(0, 1, 2, 3), "reported"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1, 2], "not an rlweave file"),
        ({"format": FORMAT_VERSION + 1, "kind": "thing"}, "upgrade rlweave"),
        ({"format": FORMAT_VERSION, "kind": "policy"}, "holds a policy, not a thing"),
    ],
)
def test_other_files_are_named(path, content, message):
    with pytest.raises(CheckpointError, match="cannot read"):
        read_file(path, "thing")
    torch.save(content, path)
    with pytest.raises(CheckpointError, match=message):
        read_file(path, "thing")


def test_a_failed_write_leaves_the_old_file_alone(path):
    path.write_bytes(b"old")
    with pytest.raises(CheckpointError, match="No space"), replacing(path) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [p.read_bytes() for p in path.parent.iterdir()] == [b"old"]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    assert read_last_checkpoint(tmp_path, missing_ok=True) is None
    with pytest.raises(CheckpointError, match="no checkpoint"):
        read_last_checkpoint(tmp_path)
    for iteration in (9, 10):
        write_file(checkpoint_path(tmp_path, iteration), "checkpoint", {"at": iteration})
    assert read_last_checkpoint(tmp_path) == {"at": 10}
    newest = checkpoint_path(tmp_path, 10)
    newest.write_bytes(newest.read_bytes()[:-30])
    with pytest.warns(RlweaveWarning, match="using the checkpoint before it"):
        assert read_last_checkpoint(tmp_path) == {"at": 9}


def test_a_folder_has_one_writer(tmp_path):
    refused = pytest.raises(CheckpointError, match="another run is writing")
    with locked(tmp_path, "logs"), refused, locked(tmp_path, "logs"):
        pass
    with locked(tmp_path, "logs"):
        pass
