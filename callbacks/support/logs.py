"""Log scalars and images at an exact step, without disturbing the logger's pending records."""

import io
from collections.abc import Mapping

from PIL.Image import Image
from stable_baselines3.common.logger import (
    DISABLED,
    CSVOutputFormat,
    HumanOutputFormat,
    JSONOutputFormat,
    KVWriter,
    Logger,
    TensorBoardOutputFormat,
)
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import FileWriter

_SB3_WRITERS = CSVOutputFormat, HumanOutputFormat, JSONOutputFormat, TensorBoardOutputFormat


def log_scalars(logger: Logger, values: Mapping[str, float], step: int, print_now: bool = False) -> None:
    """Write ``values`` to each of the logger's writers at ``step``.

    ``logger.dump`` would clear every pending key, and ``logger.record`` keeps only the last value before a dump.

    :param print_now: Print a table at once. By default the terminal shows the latest values at the next dump.
    """
    if logger.level == DISABLED:
        return
    has_custom_writer = False
    for writer in logger.output_formats:
        if isinstance(writer, TensorBoardOutputFormat):
            if file_writer := writer.writer.file_writer:  # None once it is closed.
                # One event for all the values costs little more than one value does, and is not flushed.
                scalars = [Summary.Value(tag=key, simple_value=float(value)) for key, value in values.items()]
                file_writer.add_summary(Summary(value=scalars), step)
        elif isinstance(writer, KVWriter) and (print_now or not isinstance(writer, HumanOutputFormat)):
            row = {key: float(value) for key, value in values.items()} | {"time/total_timesteps": step}
            writer.write(row, dict.fromkeys(row, ("",)), step)
            has_custom_writer |= not isinstance(writer, _SB3_WRITERS)
    if not has_custom_writer:  # It has no name to exclude, so it would get each value again, at a later step.
        exclude = ("tensorboard", "csv", "json", "stdout", "log") if print_now else ("tensorboard", "csv", "json")
        for key, value in values.items():
            logger.record(key, float(value), exclude)


def log_image(logger: Logger, tag: str, image: Image, step: int) -> None:
    """Write an RGB image to TensorBoard at ``step``."""
    png = io.BytesIO()
    image.save(png, "png", compress_level=1)
    encoded = Summary.Image(height=image.height, width=image.width, colorspace=3, encoded_image_string=png.getvalue())
    for writer in get_event_writers(logger):
        writer.add_summary(Summary(value=[Summary.Value(tag=tag, image=encoded)]), step)


def flush_tensorboard(logger: Logger) -> None:
    """Write TensorBoard's queued events to disk."""
    for writer in logger.output_formats:
        if isinstance(writer, TensorBoardOutputFormat):
            writer.writer.flush()


def get_event_writers(logger: Logger) -> list[FileWriter]:
    """Return the open TensorBoard writers of ``logger``; none if it is disabled."""
    outputs = [output for output in logger.output_formats if isinstance(output, TensorBoardOutputFormat)]
    writers: list[FileWriter | None] = [output.writer.file_writer for output in outputs]
    return [] if logger.level == DISABLED else [writer for writer in writers if writer]
