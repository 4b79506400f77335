"""The stored result of one run of a study."""

import hashlib
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from ..files import read_json, sanitize_file_name, write_bytes, write_json
from ..recipe_json import JsonSettings, get_library_versions, to_json_types


@dataclass(eq=False)
class RunRecord:
    """The stored result of a run; docs/formats.md explains each field.

    A run that failed has its curves up to the failure, and no scores.
    """

    variant: str
    seed: int
    status: Literal["ok", "diverged", "crashed"] = "ok"
    cause: str | None = None
    score: float | None = None
    best_score: float | None = None
    last_score: float | None = None
    best_timestep: int | None = None
    start_q: list[float] | None = None
    wobble: float | None = None
    dips: int | None = None
    episodes: int | None = None
    steps: int | None = None
    updates: int | None = None
    engine: str | None = None
    seconds: float | None = None
    hardware: str | None = None
    returns: list[float] = field(default_factory=list, repr=False)
    ends: list[int] = field(default_factory=list, repr=False)
    evaluations: list[list[float]] = field(default_factory=list, repr=False)
    value_bias: list[list[float]] = field(default_factory=list, repr=False)
    symptoms: list[list[Any]] = field(default_factory=list, repr=False)
    scalars: dict[str, list[list[float]]] = field(default_factory=dict, repr=False)
    settings: JsonSettings = field(default_factory=dict, repr=False)
    versions: dict[str, str] = field(default_factory=get_library_versions, repr=False)

    def write(self, directory: Path) -> None:
        content = to_json_types(vars(self), not_finite=lambda _: None) | {"settings": self.settings}
        write_json(get_record_path(directory, self.variant, self.seed), content)


def read_record(directory: Path, variant: str, seed: int) -> RunRecord:
    stored = read_json(get_record_path(directory, variant, seed), "variant", "seed", "status")
    return RunRecord(**{field.name: stored[field.name] for field in fields(RunRecord) if field.name in stored})


def list_stored_seeds(directory: Path, variant: str) -> list[int]:
    """Return the seeds for which the variant has a record, in ascending order."""
    paths = get_variant_directory(directory, variant).glob("seed-*.json")
    return sorted(int(path.stem[5:]) for path in paths if path.stem[5:].isdecimal())


def get_variant_directory(directory: Path, variant: str) -> Path:
    """Return the directory of a variant's runs. Its name is unique, and valid on every system."""
    slug = re.sub(r"[^a-z0-9=_-]+", "_", variant.lower())[:60]
    # Windows reserves names such as "aux", but a study that was started on another system may already use one.
    is_usable = slug == variant and (sanitize_file_name(slug) == slug or (directory / "runs" / slug).is_dir())
    return directory / "runs" / (slug if is_usable else f"{slug}-{hashlib.sha256(variant.encode()).hexdigest()[:8]}")


def get_record_path(directory: Path, variant: str, seed: int) -> Path:
    return get_variant_directory(directory, variant) / f"seed-{seed}.json"


def get_model_directory(directory: Path, variant: str, seed: int) -> Path:
    """Return the directory in which ``save_models=True`` stores a run's best model."""
    return get_variant_directory(directory, variant) / f"seed-{seed}"


def write_model_files(model_directory: Path, files: Mapping[str, bytes]) -> None:
    """Create ``model_directory`` atomically."""
    temporary = model_directory.with_name(f".{model_directory.name}.tmp")
    shutil.rmtree(temporary, ignore_errors=True)  # A killed process may have left one.
    for name, content in files.items():
        write_bytes(temporary / name, content)
    temporary.rename(model_directory)
