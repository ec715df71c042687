"""The library's one file format: safetensors, with a kind, a version and a checksum.

The header's metadata has one entry, "branchax": JSON with the `kind` of thing that is saved, the
format `version`, its `details`, and a SHA-256 `checksum` of the details and the arrays.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from branchax._base import checks

VERSION = 1

StrPath = str | os.PathLike[str]
Arrays = dict[str, np.ndarray]


def save(path: StrPath, kind: str, arrays: Mapping[str, Any], details: Any) -> None:
    """Writes the whole file, or leaves the path as it was."""
    on_host = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {"kind": kind, "version": VERSION, "details": details}
    header["checksum"] = _checksum(on_host, details)
    write_atomically(path, safetensors.numpy.save(on_host, {"branchax": json.dumps(header)}))


def load(path: StrPath, kind: str) -> tuple[Arrays, Any]:
    """Returns the arrays and the details. Nothing larger than the file is ever allocated."""
    Path(path).open("rb").close()  # For Python's own errors on a missing file or a folder.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = _header(path, kind, file.metadata() or {})
            with reading(path):
                arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is not a branchax file ({error}).") from None
    if header.get("checksum") != _checksum(arrays, header.get("details")):
        raise ValueError(f"{path} is damaged: its checksum does not match its contents.")
    return arrays, header.get("details")


def save_tree(path: StrPath, kind: str, tree: Any, details: Any = None) -> None:
    """Saves a pytree of arrays, each under its path. Keys and the like are saved as raw bytes."""
    leaves = _by_path(tree)
    types = {name: checks.describe(leaf) for name, leaf in leaves.items()}
    arrays = {name: _storable(leaf) for name, leaf in leaves.items()}
    save(path, kind, arrays, {"types": types, "details": details})


def load_tree(path: StrPath, kind: str, like: Any) -> tuple[Any, Any]:
    """Returns a pytree with the structure, shapes and dtypes of `like`, and the details."""
    (arrays, saved), leaves = load(path, kind), _by_path(like)
    with reading(path):
        types = dict(saved["types"])
    for name in leaves | types:
        wanted = checks.describe(leaves[name]) if name in leaves else "absent"
        if (found := types.get(name, "absent")) != wanted:
            raise ValueError(
                f"{path} is for another {kind}: {name} is {found} there, and {wanted} here."
            )
    with reading(path):
        restored = [_restored(arrays[name], leaf) for name, leaf in leaves.items()]
        return jax.tree.unflatten(jax.tree.structure(like), restored), saved["details"]


def _by_path(tree: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(tree)
    leaves = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in pairs}
    if len(leaves) < len(pairs):
        raise ValueError("Two arrays would be saved under one name. Rename one.")
    return leaves


def _storable(leaf: Any) -> np.ndarray:
    array = np.asarray(jax.random.key_data(leaf) if checks.is_key(leaf) else leaf, order="C")
    return (
        array
        if array.dtype.isbuiltin == 1 and array.dtype.kind != "c"
        else array.reshape(-1).view(np.uint8)
    )


def _restored(array: np.ndarray, like: Any) -> Any:
    if checks.is_key(like):
        keys = jax.random.wrap_key_data(jax.numpy.asarray(array), impl=jax.random.key_impl(like))
        return keys.reshape(like.shape)
    return array.reshape(-1).view(like.dtype).reshape(like.shape)


@contextlib.contextmanager
def reading(path: StrPath) -> Iterator[None]:
    """Reports whatever goes wrong in decoding a file's contents as damage to the file."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def write_atomically(path: StrPath, contents: bytes) -> None:
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def is_draft(path: Path) -> bool:
    return re.fullmatch(r"\.[0-9a-f]{16}\.draft", path.name) is not None


def _header(path: StrPath, kind: str, metadata: dict[str, str]) -> dict[str, Any]:
    if "branchax" not in metadata:
        raise ValueError(f"{path} is a safetensors file, but branchax did not write it.")
    with reading(path):
        header = json.loads(metadata["branchax"])
        is_newer, saved_kind = header["version"] > VERSION, header["kind"]
    if is_newer:
        raise ValueError(
            f"{path} has format version {header['version']}, and this branchax reads up to "
            f"version {VERSION}. Upgrade branchax."
        )
    if saved_kind != kind:
        raise ValueError(f"{path} holds a {saved_kind!r}, not a {kind!r}.")
    return header


def _checksum(arrays: Arrays, details: Any) -> str:
    digest = hashlib.sha256(json.dumps(details).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
