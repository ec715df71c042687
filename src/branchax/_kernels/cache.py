"""Keeps built kernels on disk, by the hash of all that went into them.

Entries are code that will be run, so the folder is used only if it belongs to the user and nobody
else can enter it. Each is renamed into place whole and starts with its own checksum, so processes
need no lock, and a damaged one is built again. A cache that cannot be used only costs time.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

MAX_BYTES = 256 << 20
_CHECKSUM_BYTES = 32


def content_hash(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """Returns what is stored under a key, or else the result of `build`, which it stores."""
    folder = _private_folder()
    if folder is None:
        return build()
    path = folder / f"{key}.kernel"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(key, entry[_CHECKSUM_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return entry[_CHECKSUM_BYTES:]
    binary = build()
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".kernel", delete=False) as file:
            file.write(_checksum(key, binary) + binary)
        os.replace(file.name, path)
        _evict(folder)
    return binary


def _checksum(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


def _private_folder() -> Path | None:
    """Returns the cache's folder, or None if it cannot be made or is open to other users."""
    if not (parent := os.environ.get("BRANCHAX_CACHE_DIR")):
        import platformdirs  # Only here, so that `make gpu` runs in an environment without it.

        parent = platformdirs.user_cache_dir("branchax")
    folder = Path(parent) / "kernels"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None


def _evict(folder: Path) -> None:
    """Deletes the entries that were used longest ago, until the rest fit."""
    entries = []
    for path in folder.glob("*.kernel"):
        with contextlib.suppress(FileNotFoundError):  # Another process was quicker.
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
