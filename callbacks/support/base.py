"""Base classes of the callbacks, and inspection of the other callbacks of a ``learn`` call."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EventCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from .logs import flush_tensorboard


class TopLevelCallback(BaseCallback):
    """A callback that must receive every step and the end of training, and so cannot be an event callback's child.

    :cvar read_only: The callback does not modify the model between the start and the end of training, so ``LessonDQN``
        need not check for changes. It is not inherited: each subclass declares it, or has it False.
    """

    read_only = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.read_only = vars(cls).get("read_only", False)

    def _init_callback(self) -> None:
        self._reject_trigger(self.parent)

    def _on_training_start(self) -> None:
        # SB3 loses a callback's `parent` in nested lists.
        self._reject_trigger(next((trigger for node, trigger in self._iter_callbacks() if node is self), self.parent))

    def _iter_callbacks(self) -> Iterator[tuple[BaseCallback, BaseCallback | None]]:
        """Yield every callback of the current ``learn`` call, with the event callback that it runs under, if any."""
        return _iter_tree(self.locals.get("callback", self), None)

    def _reject_trigger(self, trigger: BaseCallback | None) -> None:
        if trigger is not None:
            raise ValueError(
                f"{type(self).__name__} cannot run under {type(trigger).__name__}, where it would miss steps and the "
                "end of training. Pass it to learn() directly; it keeps its own schedule."
            )


class PeriodicCallback(TopLevelCallback):
    """Call ``_start_run``, then ``_run_measurement`` periodically and for the final weights, then ``_finish_run``.

    No timestep is measured twice. A subclass may count something other than timesteps, with ``_get_counter``.
    """

    def __init__(self, verbose: int) -> None:
        super().__init__(verbose)
        self._is_running = False  # Still true after Ctrl-C, when SB3 skips `on_training_end`.
        self._measured_timestep: int | None = None

    @abstractmethod
    def _get_period(self) -> int:
        """Return the interval between two measurements, in the units of ``_get_counter``."""

    @abstractmethod
    def _start_run(self) -> None:
        """Prepare for a ``learn`` call, or raise."""

    @abstractmethod
    def _run_measurement(self) -> bool:
        """Measure and log, and return whether training should continue."""

    def _finish_run(self) -> None:
        """Clean up after the last measurement."""

    def _get_counter(self) -> int:
        return self.num_timesteps

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._measured_timestep, self._last_timestep = None, get_last_timestep(self.model)
        self._start_run()
        self._schedule_measurement()
        self._is_running = True

    def _on_step(self) -> bool:
        # SB3 calls this before the step's update, so the last step is measured at the end, with the final weights.
        if self._get_counter() < self._next_counter or self.num_timesteps >= self._last_timestep:
            return True
        self._measured_timestep = self.num_timesteps
        self._schedule_measurement()
        return self._run_measurement()

    def _on_training_end(self) -> None:
        if not self._is_running:  # RL Zoo can end a training twice.
            return
        # They are equal if a callback stopped training, before the update.
        if self._measured_timestep != self.model.num_timesteps:
            self._measured_timestep = self.num_timesteps = self.model.num_timesteps
            self._run_measurement()
        self._finish_run()
        self._is_running = False
        flush_tensorboard(self.logger)

    def _schedule_measurement(self) -> None:
        """Wait for the next multiple of the period. With several environments, the counter can skip that value."""
        self._next_counter = (self._get_counter() // self._get_period() + 1) * self._get_period()


def get_last_timestep(model: BaseAlgorithm) -> int:
    """Return the timestep at which the starting ``learn`` call will end: SB3 completes its last rollout.

    If a rollout has no fixed length, this is a lower bound.
    """
    rollout_size = 1
    if isinstance(model, OnPolicyAlgorithm):
        rollout_size = model.n_steps * model.n_envs
    elif isinstance(frequency := getattr(model, "train_freq", None), TrainFreq):
        rollout_size = frequency.frequency * model.n_envs if frequency.unit is TrainFrequencyUnit.STEP else 1
    return int(model._total_timesteps + (model.num_timesteps - model._total_timesteps) % rollout_size)


def require_step_locals(feature: str, model: BaseAlgorithm) -> None:
    """Reject an algorithm, such as ARS, that does not pass each step's rewards and dones to callbacks."""
    if not isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm):
        raise TypeError(
            f"{feature} requires each step's rewards and dones, and {type(model).__name__} does not pass them to "
            "callbacks. BestModelCallback with eval_freq supports it, and so does evaluate."
        )


def _iter_tree(callback: object, trigger: BaseCallback | None) -> Iterator[tuple[BaseCallback, BaseCallback | None]]:
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from _iter_tree(child, trigger)
    elif isinstance(callback, BaseCallback):
        yield callback, trigger
        is_event = isinstance(callback, EventCallback) or hasattr(callback, "callback_after_eval")
        for name in "callback", "callback_on_new_best", "callback_after_eval":
            yield from _iter_tree(getattr(callback, name, None), callback if is_event else trigger)
