"""Write a study's curves and its table of hyperparameters for TensorBoard."""

import hashlib
import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard.summary import custom_scalars

from ...callbacks.support.files import remove_temporary_files
from ..files import sanitize_file_name
from ..recipe_json import fill_defaults
from ..runs.hparams import SCORE_TAG, make_hparams_event, write_events
from .manifest import make_unique_name
from .study import Study

BAND_TAGS = "mean/return", "mean_band/low", "mean_band/high"
# The names of the event files that a study writes. The last three are format 1's.
_EVENT_FILE_NAME = re.compile(r"events\.out\.tfevents\.(\d{19}\.[0-9a-f]{12}|\d{6}|episodes|steps)")


def write_tensorboard_logs(study: Study) -> None:
    """Write a run per variant with its mean and band, under ``mean/``, and one per seed, under ``seeds/``.

    The two kinds use different tags, and each variant's seeds have a tag of their own, so that no chart is crowded.
    """
    root, written_paths, used_names = study.directory / "tensorboard", set(), set[str]()
    for name, variant in study.manifest.variants.items():
        settings, directory_name = fill_defaults(variant.settings, variant.defaults), _allocate_name(name, used_names)
        axis, scores = study.get_axis(name), study.tasks[variant.task].runs[name].score
        for seed, run in study.curves[name].items():
            events = [make_hparams_event(settings, name, seed)]
            events += _make_scalar_events(axis, {f"seeds/{directory_name}": run.training})
            events += _make_scalar_events(axis[-1:], {SCORE_TAG: [scores[seed]]})
            written_paths.add(_write_if_changed(root / "seeds" / directory_name / str(seed), events))
        if curves := _get_variant_curves(study, name):
            events = [_make_layout_event(), *_make_scalar_events(axis, curves)]
            written_paths.add(_write_if_changed(root / "mean" / directory_name, events))
    for path in [*root.glob("mean/*/events.*"), *root.glob("seeds/*/*/events.*")]:
        if path not in written_paths and _EVENT_FILE_NAME.fullmatch(path.name):
            path.unlink()
            for directory in path.parents[:2]:
                with suppress(OSError):  # It is not empty.
                    directory.rmdir()


def _get_variant_curves(study: Study, name: str) -> dict[str, Any]:
    """Return the variant's curves over all seeds, by tag."""
    curves: dict[str, Any] = dict(zip(BAND_TAGS, study.get_mean_curve(name) or (), strict=False))
    for kind, tag in ("greedy", "mean/greedy_return"), ("bias", "mean/value_bias"):
        if mean := study.get_mean_curve(name, kind):
            curves[tag] = mean.value
    for kind in "value", "forgetting":
        if (median := study.get_median_curve(name, kind)) is not None:
            curves[f"diagnosis/{kind}"] = median
    if name in study.diagnosis.index:
        curves["diagnosis/ceiling"] = np.full(len(study.get_axis(name)), study.diagnosis.ceiling[name])
    for tag in study.list_scalar_tags([name]):
        if mean := study.get_scalar_curve(name, tag):
            curves[f"logged/{tag}"] = mean.value
    return curves


def _allocate_name(variant: str, used_names: set[str]) -> str:
    """Return a portable directory name for the variant that is not in ``used_names``, and add it in lower case."""
    portable_name = sanitize_file_name(variant)
    unique_name = make_unique_name(portable_name.lower(), used_names)
    used_names.add(unique_name)
    return portable_name + unique_name[len(portable_name.lower()) :]


def _make_scalar_events(axis: np.ndarray, curves: dict[str, Iterable[float]]) -> list[Event]:
    events = []
    for step, *values in zip(axis.tolist(), *curves.values(), strict=True):
        scalars = [
            Summary.Value(tag=tag, simple_value=value)
            for tag, value in zip(curves, values, strict=True)
            if math.isfinite(value)
        ]
        events += [Event(step=step, summary=Summary(value=scalars))] if scalars else []
    return events


def _make_layout_event() -> Event:
    charts = {
        "Mean return": ["Multiline", [BAND_TAGS[0]]],
        "Mean return and its 95% band": ["Margin", list(BAND_TAGS)],
        "Predicted value and its ceiling": ["Multiline", ["diagnosis/value", "diagnosis/ceiling"]],
    }
    return Event(summary=custom_scalars({"Variants": charts}))


def _write_if_changed(directory: Path, events: list[Event]) -> Path:
    """Write the events unless the directory has them already, and return their file."""
    # A running TensorBoard reads a file with a later name, but not one that was replaced.
    digest = hashlib.sha256(b"".join(event.SerializeToString() for event in events)).hexdigest()[:12]
    path = next(directory.glob(f"events.out.tfevents.*.{digest}"), None)
    if path is None:
        remove_temporary_files(directory)
        write_events(path := directory / f"events.out.tfevents.{time.time_ns()}.{digest}", events)
    return path
