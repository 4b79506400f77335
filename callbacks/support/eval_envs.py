"""Evaluation environments, built once from an id, a factory, an environment or a ``VecEnv``."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, VecNormalize, unwrap_vec_normalize

from .building import find_referenced_envs, get_default_max_envs, protect_training_files
from .checks import check_integer, reject_four_value_step
from .inspection import AnyEnv, get_attributes, has_attribute, iter_layers
from .isolation import fork_rng, override_attributes, set_inference_mode
from .masks import METHOD, uses_masks
from .normalization import (
    check_statistics,
    freeze_statistics,
    get_training_statistics,
    is_known_to_need_statistics,
    is_likely_to_need_statistics,
)
from .rollouts import Episode, Observations, step_envs, step_vec_env

type EnvSource = str | gym.Env | VecEnv | Callable[[], gym.Env | VecEnv]
type StepHook = Callable[[Observations, np.ndarray], None]

OBSERVATION_STATISTICS = ("norm_obs", "norm_obs_keys", "obs_rms", "clip_obs", "epsilon")
DETERMINISTIC_WRAPPERS = {"Monitor", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "TimeLimit"}


class EvalEnvs:
    """Environments in which a model runs batches of seeded episodes.

    :param source: An id or a factory, from which more are built as needed; or an environment or a ``VecEnv``.
    :param max_envs: The maximum number to build. By default, as many as are known to be safe.
    """

    def __init__(self, source: EnvSource, max_envs: int | None = None) -> None:
        self._max_envs = get_default_max_envs(source) if max_envs is None else check_integer("max_envs", max_envs)
        self._factory: Callable[[], Any] | None = None
        if isinstance(source, str):
            self._factory = partial(gym.make, source, disable_env_checker=True)
        elif callable(source) and not isinstance(source, AnyEnv):
            self._factory = source
        existing = find_referenced_envs(source)
        env = self._build_env() if self._factory else source
        if not isinstance(env, AnyEnv):
            raise TypeError(
                f"Cannot evaluate on {env!r}. The evaluation environment must be an id, a gymnasium.Env, an SB3 VecEnv "
                "(not a Gymnasium vector environment), or a function that returns one."
            )
        self.first = env
        if any(_get_unwrapped_ids(self.first) & _get_unwrapped_ids(other) for other in existing):
            self._factory = None  # `lambda: env` builds nothing, so there is nothing to close.
        self._envs: list[Any] = [self.first]

    def build_batch(self, episode_count: int) -> int:
        """Build the environments that ``episode_count`` episodes can use, and return how many can run at once."""
        if isinstance(self.first, VecEnv):
            return min(episode_count, self.first.num_envs)
        while self._factory and len(self._envs) < min(episode_count, self._max_envs):
            env = self._build_env()
            if env.unwrapped is self.first.unwrapped:
                self._factory = None
            else:
                self._envs.append(env)
        return min(episode_count, len(self._envs))

    def split_seeds(self, episode_count: int, seed: int) -> Iterator[range]:
        """Split the seeds of ``episode_count`` episodes into batches for :meth:`run_episodes`."""
        batch_size, stop = self.build_batch(episode_count), seed + episode_count
        return (range(start, min(start + batch_size, stop)) for start in range(seed, stop, batch_size))

    def run_episodes(
        self,
        model: PolicyPredictor,
        seeds: range,
        max_steps: int,
        on_progress: Callable[[int, int], None],
        *,
        deterministic: bool = True,
        stop_at_life_loss: bool = False,
        on_step: StepHook | None = None,
    ) -> list[Episode]:
        """Run one batch of episodes with raw rewards and frozen statistics. The model's training state is unchanged.

        :param on_progress: Receives the number of steps taken and of episodes finished since its last call.
        :param stop_at_life_loss: As in :func:`step_vec_env`.
        :param on_step: Receives each batch of observations, as the model received it, and the selected actions.
        """
        training_normalizer = model.get_vec_normalize_env() if isinstance(model, BaseAlgorithm) else None
        eval_normalizer = self._get_normalizer()
        masked = uses_masks(model)
        needs_masks = masked and (hasattr(model, "masked") or has_attribute(getattr(model, "env", None), METHOD))
        state = None

        def select_actions(observations: Observations, masks: np.ndarray | None) -> np.ndarray:
            nonlocal state
            if training_normalizer is not None and eval_normalizer is None:
                observations = training_normalizer.normalize_obs(observations)
            extras: dict[str, Any] = {} if state is None else {"state": state}  # A recurrent policy has a state.
            if masks is not None:
                extras[METHOD] = masks
            elif needs_masks:
                raise ValueError(
                    f"{type(model).__name__} trains with action masks, and the evaluation environment {self.first} "
                    "provides none. Give it an action_masks() method or info['action_mask'], as in training."
                )
            actions, state = model.predict(observations, deterministic=deterministic, **extras)
            if on_step:
                on_step(observations, actions)
            return actions

        envs, episodes = self._envs[: len(seeds)], [Episode() for _ in seeds]
        if isinstance(self.first, VecEnv):
            steps = step_vec_env(self.first, episodes, select_actions, seeds[0], max_steps, masked, stop_at_life_loss)
        else:
            steps = step_envs(envs, episodes, select_actions, seeds[0], max_steps, masked)
        with ExitStack() as stack:
            stack.enter_context(fork_rng(seeds[0], getattr(model, "device", None)))
            if isinstance(model, BaseAlgorithm):
                stack.enter_context(set_inference_mode(model.policy))
            if eval_normalizer is not None:
                source = vars(training_normalizer or eval_normalizer)
                frozen = {name: source.get(name) for name in OBSERVATION_STATISTICS}
                stack.enter_context(override_attributes(eval_normalizer, training=False, norm_reward=False, **frozen))
            scale = stack.enter_context(freeze_statistics(envs, get_training_statistics(model)))
            previous_count = len(seeds)
            try:
                for running_count in steps:
                    on_progress(previous_count, previous_count - running_count)
                    previous_count = running_count
            except ValueError as error:
                reject_four_value_step(error)
                raise
        if previous_count:  # The capped episodes.
            on_progress(0, previous_count)
        if scale != 1:
            # NormalizeReward's scale drifts, so only raw scores compare. Rounding restores a reward of 1 as exactly 1.
            for episode in episodes:
                episode.rewards = [float(f"{reward * scale:.6g}") for reward in episode.rewards]
        return episodes

    def get_time_limit(self) -> int | None:
        """Return the first environment's step limit: that of its ``TimeLimit``, or its ``max_episode_steps``."""
        for name in "_max_episode_steps", "max_episode_steps":
            if has_attribute(self.first, name) and isinstance(limit := get_attributes(self.first, name)[0], Real):
                return int(float(limit)) if math.isfinite(limit) else None
        return None

    def is_deterministic(self) -> bool:
        """Return whether the same actions are known to give the same episode, whatever the seed.

        No number of identical episodes could show that, because a random event may be rare. It is known if the
        environment's metadata declares it, or from the transition table of Gymnasium's grid worlds.
        """
        for layer in iter_layers(self.first):
            if isinstance(layer, VecEnv):
                if type(layer) not in (DummyVecEnv, VecMonitor, VecNormalize):
                    return False
            elif isinstance(layer, gym.Wrapper):
                is_library_class = type(layer).__module__.startswith(("gymnasium.", "stable_baselines3."))
                if not (is_library_class and type(layer).__name__ in DETERMINISTIC_WRAPPERS):
                    return False
            elif not (layer.metadata.get("deterministic") is True or _has_deterministic_table(layer)):
                return False
        return not isinstance(self.first, VecEnv) or self.first.num_envs == 1  # They may be different tasks.

    def is_training_env(self, model: BaseAlgorithm) -> bool:
        """Return whether evaluating here would step an environment that ``model`` trains on, under any wrappers."""
        return model.env is not None and not _get_unwrapped_ids(self.first).isdisjoint(_get_unwrapped_ids(model.env))

    def check_model(self, model: BaseAlgorithm, is_training: bool) -> None:
        """Raise now for any configuration that would fail, or give a wrong result, at the first evaluation.

        :param is_training: Whether ``model`` is inside ``learn``.
        """
        if is_training and self.is_training_env(model):
            raise ValueError(
                f"The evaluation environment {self.first} is the training environment, and stepping it would corrupt "
                "the model's transitions. Pass its id, a function that builds one, or a second instance."
            )
        for name in ("observation_space", "action_space"):
            env_space, model_space = getattr(self.first, name), getattr(model, name)
            if _get_space_signature(env_space) != _get_space_signature(model_space):
                raise ValueError(
                    f"The evaluation environment's {name} is {env_space}, but the model's is {model_space}. "
                    "Give it the same wrappers as the training environment."
                )
        check_statistics(model, self.first)
        training_normalizer, eval_normalizer = model.get_vec_normalize_env(), self._get_normalizer()
        normalizer = training_normalizer or eval_normalizer
        rewards_only = normalizer is not None and not normalizer.norm_obs
        required = is_known_to_need_statistics(model) or (is_likely_to_need_statistics(model) and not rewards_only)
        if required and not is_training and not _has_statistics(normalizer):
            raise ValueError(
                f"This {type(model).__name__} trained under VecNormalize, and its statistics are missing. Pass "
                "env=VecNormalize.load('best_vecnormalize.pkl', make_vec_env(...)), or, if only its rewards were "
                "normalized, env=VecNormalize(make_vec_env(...), norm_obs=False)."
            )
        if training_normalizer is not None and training_normalizer.norm_obs and eval_normalizer is None:
            actual, expected = (_get_subspaces(env.observation_space) for env in (self.first, training_normalizer))
            for key in training_normalizer.norm_obs_keys or [""]:
                if actual[key].shape != expected[key].shape:
                    raise ValueError(
                        f"Training reshapes observations from {expected[key].shape} to {actual[key].shape} after "
                        "VecNormalize. Give the evaluation environment a VecNormalize at the same position; it will "
                        "use the training statistics."
                    )

    def close(self) -> None:
        """Close the environments that were built here, and no others."""
        if self._factory:
            for env in self._envs:
                env.close()

    def _build_env(self) -> Any:
        with fork_rng(0), protect_training_files():
            return self._factory and self._factory()

    def _get_normalizer(self) -> VecNormalize | None:
        return unwrap_vec_normalize(self.first) if isinstance(self.first, VecEnv) else None


def _has_deterministic_table(env: Any) -> bool:
    if type(env) not in (CliffWalkingEnv, FrozenLakeEnv):  # A subclass may ignore the table.
        return False
    distributions = [[outcome[0] for outcome in outcomes] for row in env.P.values() for outcomes in row.values()]
    return all(np.count_nonzero(probabilities) == 1 for probabilities in [env.initial_state_distrib, *distributions])


def _has_statistics(normalizer: VecNormalize | None) -> bool:
    if normalizer is None or not normalizer.norm_obs:
        return False
    parts = normalizer.obs_rms.values() if isinstance(normalizer.obs_rms, dict) else [normalizer.obs_rms]
    return all(part.count >= 1 for part in parts)


def _get_subspaces(space: spaces.Space) -> dict[str, spaces.Space]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}


def _get_space_signature(space: spaces.Space) -> dict[str, Any]:
    """Return what must be equal between two spaces. ``predict`` transposes images, so the order of axes may differ."""
    return {
        key: int(part.n) if isinstance(part, spaces.Discrete) else sorted(part.shape or ())
        for key, part in _get_subspaces(space).items()
    }


def _get_unwrapped_ids(env: AnyEnv) -> set[int]:
    unwrapped = env.unwrapped
    return {id(inner.unwrapped) for inner in unwrapped.envs} if isinstance(unwrapped, DummyVecEnv) else {id(unwrapped)}
