"""Stop a process cleanly: a run on SIGINT or SIGTERM, and a worker when its parent ends."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

import psutil

_DEFAULT_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_received_signals: list[int] = []


class Terminated(SystemExit):
    """The process received SIGTERM, which Slurm and ``docker stop`` send."""

    def __init__(self, code: int = 128 + signal.SIGTERM) -> None:
        super().__init__(code)


STOP_EXCEPTIONS = KeyboardInterrupt, Terminated


@contextmanager
def handle_stop_signals() -> Iterator[None]:
    """Exit the block with ``KeyboardInterrupt`` or :class:`Terminated` if SIGINT or SIGTERM arrives in it.

    That holds even if compiled code converts the exception to a ``SystemError``, or an environment catches it.
    Only default handlers are replaced, and they are restored afterwards.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number, default in _DEFAULT_HANDLERS.items():
                if signal.getsignal(number) == default:
                    stack.callback(_received_signals.clear)
                    stack.callback(signal.signal, number, signal.signal(number, _handle_signal))
        try:
            yield
        except STOP_EXCEPTIONS:
            raise
        except BaseException as error:
            raise_if_stopped()
            if stop := next((cause for cause in iterate_causes(error) if isinstance(cause, STOP_EXCEPTIONS)), None):
                raise type(stop) from None
            raise
        raise_if_stopped()


def raise_if_stopped() -> None:
    """Raise the exception of the first signal received, if any."""
    if _received_signals:
        raise (KeyboardInterrupt if _received_signals[0] == signal.SIGINT else Terminated) from None


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield ``error`` and the exceptions that are chained to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _handle_signal(number: int, _: FrameType | None) -> None:
    _received_signals.append(number)
    if len(_received_signals) == 1 or number == signal.SIGINT:  # A second SIGTERM must not interrupt the checkpoint.
        raise_if_stopped()


def exit_with_parent(parent_pid: int) -> None:
    """End this worker when its parent ends. After SIGKILL, the parent cannot shut its pool down."""

    def wait_and_exit() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent_pid).wait()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
