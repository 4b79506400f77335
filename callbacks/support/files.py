"""Write files atomically, lock them, and check their format version."""

import glob
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedWriter
from pathlib import Path
from typing import ClassVar
from weakref import WeakValueDictionary

from filelock import FileLock, Timeout


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BufferedWriter]:
    """Open a temporary sibling of ``path`` for binary writing, and rename it to ``path`` if the block succeeds.

    :param path: The file to write. Missing directories are created, and a symbolic link is followed.
    """
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            temporary_path.replace(path)
        except FileNotFoundError:
            # A concurrent writer finished first and removed this temporary file. Treat it as the last writer.
            if not path.exists():
                raise
        remove_temporary_files(path.parent, glob.escape(path.name))
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path, pattern: str = "*") -> None:
    """Delete the temporary files that :func:`atomic_write` left in ``directory`` when its process was killed.

    :param pattern: A glob of the destination files. No other process may be writing those files.
    """
    for path in directory.glob(f".{pattern}.{'[0-9a-f]' * 8}.tmp"):
        path.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write ``text`` to ``path`` atomically, as UTF-8."""
    with atomic_write(path) as file:
        file.write(text.encode())


def check_format_version(source: object, version: int, max_version: int) -> None:
    """Reject a file from a later release. Reading only its known fields could give wrong results."""
    if version > max_version:
        raise ValueError(f"{source} has format {version}, which needs a newer sb3-dqn-lessons. Upgrade it.")


class RunLock:
    """A file lock that a callback holds during a ``learn`` call.

    SB3 does not tell a callback that ``learn`` has raised, so after Ctrl-C in a notebook the lock is still held. A
    thread runs one ``learn`` at a time, and so may take over a lock that it, or a finished thread, acquired.
    """

    _holders: ClassVar[WeakValueDictionary[Path, RunLock]] = WeakValueDictionary()

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._lock = FileLock(self._path, thread_local=False)
        self._thread = threading.current_thread()

    @property
    def is_held(self) -> bool:
        return self._lock.is_locked

    def try_acquire(self) -> bool:
        """Acquire the lock without blocking, and return whether that succeeded."""
        holder = self._holders.get(self._path)
        if holder and (holder._thread is threading.current_thread() or not holder._thread.is_alive()):
            holder.release()
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return False
        self._holders[self._path] = self
        return True

    def release(self) -> None:
        self._lock.release(force=True)
