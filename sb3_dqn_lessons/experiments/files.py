"""Write files safely: versioned JSON, directory locks, portable names, and never over a file of the user's."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pathvalidate import sanitize_filename

from ..callbacks.support.files import atomic_write, check_format_version, remove_temporary_files, write_text

FORMAT = 3
LOCK = ".lock"
GENERATOR = "sb3-dqn-lessons"
SIGNATURE_BYTES = 1024

type Kind = Literal["export", "video", "demo", "wobble plot", "report", "figure", "table of runs"]
# A pattern in the first or last SIGNATURE_BYTES of each kind. Release 0.1.0's PNG files are known by their width.
_PNG_SIGNATURE = rb"Software\x00" + GENERATOR.encode()
_SIGNATURES: dict[Kind, bytes] = {
    "export": rb'\A\{"format":\d+,"(inputs|first_observation)":|\A\x08.\x12.' + GENERATOR.encode(),
    "video": GENERATOR.encode(),
    "demo": rb'href="data:,">\s*<title>Balance the pole',
    "wobble plot": _PNG_SIGNATURE + rb"|IHDR\x00\x00\x04\x92\x00\x00\x02\xcb.*Matplotlib",
    "report": rb'href="data:,">\s*<title>Study of ',
    "figure": _PNG_SIGNATURE + rb"|IHDR\x00\x00\x03\x70.*Matplotlib",
    "table of runs": rb"\A(\xef\xbb\xbf)?variant,task,seed,status,cause,score,",
}
# For the file that marks a run or a study, the relative paths of its records.
_RECORDS = {
    "run.json": r"run\.json|checkpoint\.npz|episodes\.csv|evaluations\.npz|(best|last)_\w+\.(zip|json|pkl)",
    "study.json": r"study\.json|runs/[^/]+/seed-\d+\.json|report\.html|runs\.csv|summary\.tex|figures/[^/]+\.(png|pdf)",
}


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    """Write ``content`` to ``path`` atomically."""
    with atomic_write(path) as file:
        file.write(content)


def write_json(path: Path, content: dict[str, Any], indent: int | None = None) -> None:
    """Store ``content`` atomically, with the current ``FORMAT`` unless it has a ``format`` key."""
    write_text(path, encode_json(content, indent))


def encode_json(content: dict[str, Any], indent: int | None = None) -> str:
    """Return the text that :func:`write_json` writes."""
    return json.dumps({"format": FORMAT, **content}, indent=indent, allow_nan=False) + "\n"


def read_json(path: Path, *required_keys: str) -> dict[str, Any]:
    """Read a file of :func:`write_json`, which must have the ``required_keys``."""
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= FORMAT and (missing := [key for key in required_keys if key not in content]):
            raise KeyError(*missing)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is corrupt, or is from another program ({error}). Restore it or move it.") from error
    check_format_version(path, content["format"], FORMAT)
    return content


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock ``directory`` against other processes. The operating system releases the lock if this one is killed."""
    if directory.is_file():
        raise ValueError(f"out={str(directory)!r} is a file. Pass a directory.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK).acquire(blocking=False)
    except Timeout:
        raise ValueError(
            f"Another process has locked out={str(directory)!r}. Wait, or pass another directory."
        ) from None
    with lock:
        remove_temporary_files(directory)
        yield


def sanitize_file_name(text: str) -> str:
    """Return ``text`` as the name of a file or a directory, changed only as far as some system needs."""
    return sanitize_filename(text, "_", platform="universal", max_len=150).strip(". ") or "_"


def has_signature_of(path: Path, kind: Kind) -> bool:
    """Return whether ``path`` is a file of this kind that this package wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(SIGNATURE_BYTES)
        file.seek(max(len(head), path.stat().st_size - SIGNATURE_BYTES))
        return re.search(_SIGNATURES[kind], head + file.read(), re.DOTALL) is not None


def check_output(path: str | os.PathLike[str], kind: Kind) -> None:
    """Raise ``FileExistsError`` if writing to ``path`` would replace a foreign file, or a record of a run or study."""
    path = Path(path)
    if kind in ("export", "demo", "wobble plot"):
        resolved = path.resolve()
        for directory in resolved.parents[:3]:
            for marker, records in _RECORDS.items():
                if (directory / marker).exists() and re.fullmatch(records, resolved.relative_to(directory).as_posix()):
                    raise FileExistsError(
                        f"{path} belongs to the {Path(marker).stem} in {directory}. Give the {kind} another name."
                    )
    if path.exists() and not has_signature_of(path, kind):
        raise FileExistsError(
            f"{path} exists, and this package did not write it. Move it, or give the {kind} another path."
        )
