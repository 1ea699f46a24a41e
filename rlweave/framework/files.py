"""Versioned files of tensors and plain data: written atomically, read without running code."""

import errno
import os
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from rlweave.framework.batch import Batch, as_batch, as_dict
from rlweave.framework.errors import CheckpointError, ConfigError
from rlweave.framework.migrations import FORMAT_VERSION, upgraded

_CONTAINERS = (
    set,
    frozenset,
    deque,
    Counter,
    OrderedDict,
    defaultdict,
)  # which torch would not keep
_FACTORIES = (int, float, list, dict, set)
_TAG = "__rlweave__"
_DOS_DIRECTORY = 0x10  # torch reads a record with this flag as uninitialised memory


class DamagedFileError(CheckpointError):
    """The file is cut off, corrupted or not ours."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)  # in a received folder it may be a link to any file
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(
            f"cannot write {path}: {cause}. Earlier files are intact; check the disk's free "
            "space and permissions"
        ) from error


def output_file(flag: str, path: str | os.PathLike[str], endings: Collection[str]) -> Path:
    """Check a file to write. Asking for its ending also protects files of other kinds."""
    if (path := Path(path)).suffix.lower() not in endings or path.is_dir():
        raise ConfigError(f"{flag} must be a file that ends in {' or '.join(endings)}, not {path}")
    return path


def write_file(path: Path, kind: str, content: Any) -> None:
    packed = {"format": FORMAT_VERSION, "kind": kind, "content": _pack(content, kind)}
    with replacing(path) as file:
        torch.save(packed, file)


def read_file(path: Path, kind: str) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify checksums
            flagged = any(info.external_attr & _DOS_DIRECTORY for info in archive.infolist())
            if flagged or archive.testzip() is not None:
                raise zipfile.BadZipFile
        packed = torch.load(path, map_location="cpu", weights_only=True)
        version, found = int(packed["format"]), packed["kind"]
    except MemoryError:
        raise
    except Exception as error:  # damage can surface in the zip, text or pickle decoder
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # a wild seek
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        raise DamagedFileError(f"{path} is cut off, damaged or not an rlweave file") from error
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format {version}, and this rlweave reads up to format {FORMAT_VERSION}; "
            "upgrade rlweave"
        )
    if found != kind:
        raise CheckpointError(f"{path} holds a {found}, not a {kind}; give the run's folder")
    return upgraded(kind, version, _unpack(packed["content"]))


def require_savable(value: Any, where: str, *, exactly: bool = False) -> None:
    """Refuse what a file cannot hold or, with `exactly`, would give back as another type."""
    if isinstance(value, (*_CONTAINERS, dict, list, tuple)):
        if exactly and type(value) not in (*_CONTAINERS, dict, list, tuple, torch.Size):
            raise CheckpointError(
                f"{where} is a {type(value).__name__}, and would not come back as one; use a plain "
                "tuple, list or dict"
            )
        _factory_name(value, where)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _pack_key(key, where)
            require_savable(item, f"{where}[{key!r}]", exactly=exactly)
    elif not isinstance(value, torch.Tensor):  # which would be copied
        _pack(value[:0] if isinstance(value, np.ndarray) and value.ndim else value, where)


def _factory_name(value: Any, where: str) -> str | None:
    factory = value.default_factory if type(value) is defaultdict else None
    if factory is not None and factory not in _FACTORIES:
        raise CheckpointError(
            f"cannot save {where}, a defaultdict of {factory!r}; make it one of "
            f"{', '.join(each.__name__ for each in _FACTORIES)}"
        )
    return factory and factory.__name__


def _pack(value: Any, where: str) -> Any:
    if type(value) in _CONTAINERS and not hasattr(value, "_metadata"):  # as a module's state has
        items = _pack_items(value, where) if isinstance(value, dict) else _pack([*value], where)
        more = value.maxlen if type(value) is deque else _factory_name(value, where)
        return {_TAG: type(value).__name__, "data": items, "with": more}
    # torch's safe loader reads neither of these two as pickle writes them.
    if type(value) is bytes and not value:
        return {_TAG: "bytes", "data": ""}
    if type(value) is int and value.bit_length() > 2000:
        return {_TAG: "int", "data": hex(value)}
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        # Saving a view would save all of the tensor behind it.
        return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        tensor = torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
        return {_TAG: "array" if isinstance(value, np.ndarray) else "scalar", "data": tensor}
    if isinstance(value, Batch):  # type: ignore[misc]
        return {_TAG: "batch", "data": _pack(as_dict(value), where)}
    if isinstance(value, dict):
        packed = dict(_pack_items(value, where))
        return {_TAG: "dict", "data": list(packed.items())} if _TAG in packed else packed
    if isinstance(value, list | tuple):
        items = [_pack(item, f"{where}[{i}]") for i, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    raise CheckpointError(
        f"cannot save {where}, a {type(value).__name__}; state may hold only tensors, arrays, "
        "numbers, text, None, and lists, tuples, sets, deques and dicts of them"
    )


def _pack_items(table: dict[Any, Any], where: str) -> list[tuple[Any, Any]]:
    return [(_pack_key(k, where), _pack(v, f"{where}[{k!r}]")) for k, v in table.items()]


def _pack_key(key: Any, where: str) -> Any:
    if isinstance(key, tuple):
        return tuple(_pack_key(part, where) for part in key)
    # A NumPy scalar hashes like the Python one, so lookups still find it.
    packed = _pack(key.item() if isinstance(key, np.generic) else key, f"a key of {where}")
    if isinstance(packed, dict):
        raise CheckpointError(f"cannot save the key {key!r} of {where}; use text or a number")
    return packed


def _unpack(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_unpack, value))
    if not isinstance(value, dict):
        return value
    match value.get(_TAG):
        case "array":
            return value["data"].numpy()
        case "scalar":
            return value["data"].numpy()[()]
        case "batch":
            return as_batch(_unpack(value["data"]))
        case "dict":
            return dict(_unpack(value["data"]))
        case "deque":
            return deque(_unpack(value["data"]), value["with"])
        case "set" | "frozenset" as name:
            return (set if name == "set" else frozenset)(_unpack(value["data"]))
        case "Counter" | "OrderedDict" as name:
            return (Counter if name == "Counter" else OrderedDict)(dict(_unpack(value["data"])))
        case "defaultdict":
            factory = {each.__name__: each for each in _FACTORIES}.get(value["with"])
            return defaultdict(factory, _unpack(value["data"]))
        case "bytes":
            return bytes.fromhex(value["data"])
        case "int":
            return int(value["data"], 16)
    return {k: _unpack(v) for k, v in value.items()}
