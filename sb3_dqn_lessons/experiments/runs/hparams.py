"""A run's row in TensorBoard's HPARAMS table.

TensorBoard cannot sort or filter a column whose values differ in type, and runs that know nothing of each other share
one table. So a column's type follows from its name alone.
"""

import math
from collections.abc import Iterable
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ...callbacks.support.files import atomic_write
from ..recipe_json import JsonSettings, format_description

SCORE_TAG = "eval/score"
# These columns hold text. Text in any other setting, such as a schedule for learning_rate, goes to "NAME (text)".
_TEXT_COLUMNS = {"variant", "name", "algorithm", "policy", "policy_kwargs", "net_arch", "callback", "device", "engine"}
_TEXT_COLUMNS |= {"env", "env_kwargs", "eval_env", "loss", "replay_buffer_class", "replay_buffer_kwargs"}


def make_hparams_event(settings: JsonSettings, variant: str, seed: int) -> Event:
    """Return the event that gives a run its row. A setting that is None leaves its cell empty.

    It declares no columns. TensorBoard would use one arbitrary run's for all, and without any it joins every run's.
    """
    row: dict[str, str | float] = {}
    for name, value in ({"variant": variant, "seed": seed} | settings).items():
        if value is None:
            continue
        if name in _TEXT_COLUMNS:
            row[name] = format_description(value)
        elif isinstance(value, int | float) and math.isfinite(value):
            row[name] = value
        else:
            row[f"{name} (text)"] = format_description(value)
    return Event(summary=hparams_pb(row, trial_id="", start_time_secs=0))  # With no id, a row is named after its run.


def write_events(path: Path, events: Iterable[Event]) -> None:
    with atomic_write(path) as file:
        writer = RecordWriter(file)
        for event in Event(file_version="brain.Event:2"), *events:
            writer.write(event.SerializeToString())
