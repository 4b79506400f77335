"""Compare what a critic predicts with the return that its policy then obtains."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from .evaluation import make_progress_counter
from .support import critics
from .support.base import PeriodicCallback
from .support.checks import check_integer
from .support.eval_envs import EnvSource, EvalEnvs
from .support.isolation import fork_rng, override_attributes
from .support.logs import log_scalars
from .support.normalization import get_reward_scale, get_vec_normalize_scale, read_statistics
from .support.rollouts import Observations, concatenate_batches

STEPS_PER_CHUNK = 64  # The critic reads this many steps at once: few calls, and few images in memory.


class ValueBias(NamedTuple):
    """One measurement, in the environment's reward units; ``bias = predicted - obtained``."""

    timestep: int
    predicted: float
    obtained: float
    bias: float


def compute_value_errors(
    values: np.ndarray, rewards: np.ndarray, gamma: float, terminated: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each step of an episode, the error of its value and its weight: the fraction of a bias that it shows.

    After a terminal state the return is known, and the weight is 1. After a truncation it is not, so it is
    bootstrapped from the last state's value. That is biased too: k steps before the truncation, a bias b shows as only
    ``b * (1 - gamma**k)``.
    """
    errors, weights = np.zeros(len(values)), np.zeros(len(values))
    known_count, obtained, weight = (len(values), 0.0, 1.0) if terminated else (len(values) - 1, values[-1], 0.0)
    for t in reversed(range(known_count)):
        obtained = rewards[t] + gamma * obtained
        weight = (1 - gamma) + gamma * weight
        errors[t], weights[t] = values[t] - obtained, weight
    return errors, weights


class ValueBiasCallback(PeriodicCallback):
    """Log the predicted value of visited states against the discounted return obtained from them.

    Each critic is compared with the policy that it estimates: greedy for DQN, QR-DQN, TD3 and DDPG, and sampled for
    the rest. The return of SAC, TQC and CrossQ includes the entropy bonus. Episodes truncated by a time limit
    are bootstrapped.

    :param eval_env: An id, a factory, an environment or a ``VecEnv``, with the rewards that training sees before it
        normalizes them; never the training environment.
    :param eval_freq: Environment steps between measurements. The final weights are measured too.
    :param n_eval_episodes: Episodes per measurement. By default 5 from an id or a factory, and one in each
        environment that is passed as an instance, up to 5.
    :param seed: Episode i is reset with ``seed + i``.
    :param max_episode_steps: Longer episodes are truncated here, as by a time limit.
    :param max_envs: As in :func:`evaluate`.
    :param verbose: 1 prints each measurement.
    """

    read_only = True

    def __init__(
        self,
        eval_env: EnvSource,
        eval_freq: int = 5_000,
        n_eval_episodes: int | None = None,
        *,
        seed: int = 2_000_000,
        max_episode_steps: int = 500,
        max_envs: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.eval_env = eval_env
        self.eval_freq = check_integer("eval_freq", eval_freq)
        self.n_eval_episodes = None if n_eval_episodes is None else check_integer("n_eval_episodes", n_eval_episodes)
        self.seed = check_integer("seed", seed, 0)
        self.max_episode_steps = check_integer("max_episode_steps", max_episode_steps, 2)
        self.max_envs = None if max_envs is None else check_integer("max_envs", max_envs)
        self.measurements: list[ValueBias] = []

    @property
    def last_bias(self) -> float | None:
        """Predicted minus obtained at the latest measurement; NaN if ``gamma`` is 1 and no episode terminated."""
        return self.measurements[-1].bias if self.measurements else None

    def _get_period(self) -> int:
        return self.eval_freq

    def _start_run(self) -> None:
        if not critics.has_readable_critic(self.model):
            raise TypeError(
                f"ValueBiasCallback finds no critic in {type(self.model).__name__}. It supports {critics.SUPPORTED}."
            )
        if not self._is_running:  # After Ctrl-C they are still open.
            self._envs = EvalEnvs(self.eval_env, self.max_envs)
        self._envs.check_model(self.model, is_training=True)

    def _finish_run(self) -> None:
        self._envs.close()

    def _run_measurement(self) -> bool:
        is_factory = callable(self.eval_env) and isinstance(self._envs.first, gym.Env)
        default_count = 5 if isinstance(self.eval_env, str) or is_factory else self._envs.build_batch(5)
        episode_count = self.n_eval_episodes or default_count
        batches, counter = self._envs.split_seeds(episode_count, self.seed), make_progress_counter(episode_count)
        values, errors, weights = np.hstack([row for seeds in batches for row in self._measure_batch(seeds, counter)])
        predicted = bias = float("nan")
        if weights.any():
            value_scale = get_vec_normalize_scale(self.model) * get_reward_scale(read_statistics(self.model.env))
            predicted = value_scale * float(np.average(values, weights=weights))
            bias = value_scale * float(errors[weights > 0].sum() / weights.sum())
        step, obtained = self.model.num_timesteps, predicted - bias
        self.measurements.append(ValueBias(step, predicted, obtained, bias))
        scalars = {"value/predicted": predicted, "value/obtained": obtained, "value/bias": bias}
        log_scalars(self.logger, scalars, step)
        if self.verbose:
            print(f"Step {step:,}: predicted value {predicted:.4g}, obtained {obtained:.4g}, bias {bias:+.3g}")
        return True

    def _measure_batch(self, seeds: range, on_progress: Callable[[int, int], None]) -> Iterator[np.ndarray]:
        """Yield the values, errors and weights of each episode of one batch."""
        model: Any = self.model
        pending: list[tuple[Observations, np.ndarray]] = []
        chunks: list[np.ndarray] = []
        # With gSDE, SAC's critic assumes new noise at every step, and PPO's sees it as often as in training.
        noise_period = 0 if not model.use_sde else 1 if critics.is_soft(model) else model.sde_sample_freq
        chunk_size = 1 if critics.is_recurrent(model) else STEPS_PER_CHUNK
        step_count, hidden_states = 0, None

        def read_pending() -> None:
            nonlocal hidden_states
            observations, actions = zip(*pending, strict=True)
            values, bonuses, hidden_states = critics.predict_values(
                model, concatenate_batches(observations), np.concatenate(actions), hidden_states
            )
            chunks.append(np.reshape([values, bonuses], (2, len(pending), -1)))
            pending.clear()

        def record_step(observations: Observations, actions: np.ndarray) -> None:
            nonlocal step_count
            if len(pending) == chunk_size:
                read_pending()
            pending.append((concatenate_batches([observations]), actions))  # A copy: a VecEnv may reuse its array.
            step_count += 1
            if noise_period > 0 and step_count % noise_period == 0:
                model.policy.reset_noise(len(actions))

        with fork_rng(seeds[0], model.device), ExitStack() as stack:
            if model.use_sde:  # Restore the training noise afterwards.
                stack.enter_context(override_attributes(getattr(model, "actor", model.policy).action_dist))
                model.policy.reset_noise(len(seeds))
            episodes = self._envs.run_episodes(
                model,
                seeds,
                self.max_episode_steps,
                on_progress,
                deterministic=critics.is_greedy_critic(model),
                stop_at_life_loss=True,
                on_step=record_step,
            )
            read_pending()

        normalizer, table = model.get_vec_normalize_env(), np.concatenate(chunks, axis=1)
        scale = get_reward_scale(read_statistics(model.env))
        for row, episode in enumerate(episodes):
            values, bonuses = table[:, : len(episode.rewards), row]
            rewards = np.array(episode.rewards) / scale
            if normalizer:
                rewards = normalizer.normalize_reward(rewards).astype(float)
            rewards[:-1] += model.gamma * bonuses[1:]  # Q(s, a) counts entropy from the next state on.
            yield np.stack([values, *compute_value_errors(values, rewards, model.gamma, episode.end == "terminated")])
