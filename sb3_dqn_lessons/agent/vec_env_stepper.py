"""Step a ``DummyVecEnv`` without its deep copies, and keep what its automatic reset would overwrite."""

from copy import deepcopy

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from ..callbacks.support.masks import KEY
from .action_masks import FINAL_MASK, MaskTracker
from .exploration import EpisodeState
from .observations import Observations, map_arrays
from .replay import IndexedReplay, Replay

_IMMUTABLE = {bool, int, float, str, np.bool_, np.int64, np.float32, np.float64}
_STEP_METHODS = "step", "step_async", "step_wait", "_save_obs", "_obs_from_buf"


def _copy_value(value: object) -> object:
    """Do what ``deepcopy`` does, which is slow even for the numbers, arrays and dicts that most values are."""
    if type(value) in _IMMUTABLE:
        return value
    if type(value) is dict:
        return {key: _copy_value(item) for key, item in value.items()}
    return value.copy() if type(value) is np.ndarray and value.dtype != object else deepcopy(value)


def get_final_observations(
    observations: Observations, dones: np.ndarray, infos: list[dict], normalizer: VecNormalize | None
) -> Observations:
    """Return raw ``observations`` with each finished episode's last one in place of the next episode's first."""
    result = map_arrays(np.copy, observations)
    for index in dones.nonzero()[0]:
        if (final := infos[index].get("terminal_observation")) is not None:
            final = normalizer.unnormalize_obs(final) if normalizer and normalizer.norm_obs else final
            map_arrays(lambda array, value, index=index: array.__setitem__(index, value), result, final)
    return result


class VecEnvStepper:
    """Does what ``env.step`` does, and holds the state of the current episodes.

    :ivar is_direct: The environments are in a plain ``DummyVecEnv``, so an episode's last state is copied in time.
    :ivar mask_tracker: Their action masks, for a masked model.
    """

    def __init__(self, env: VecEnv, masked: bool, previous: VecEnvStepper | None = None) -> None:
        self.env = env
        previous = previous if previous and previous.env is env else None  # its episodes are still running
        self.episodes: list[EpisodeState] = (
            previous.episodes if previous else [EpisodeState() for _ in range(env.num_envs)]
        )
        self.mask_tracker: MaskTracker | None = None
        if masked:
            self.mask_tracker = (previous and previous.mask_tracker) or MaskTracker(env)
        self._inner: DummyVecEnv = env.unwrapped  # type: ignore[assignment]
        self._has_stock_class = all(
            getattr(type(self._inner), name, None) is getattr(DummyVecEnv, name) for name in _STEP_METHODS
        )
        self._attribute_names = vars(self._inner).keys()
        self.is_direct = self._has_stock_class and self._attribute_names.isdisjoint(_STEP_METHODS)
        self._is_unwrapped = self.is_direct and self._inner is env

    def start_episodes(self) -> None:
        """Start the episodes that the environments have just been reset for."""
        self.episodes = [EpisodeState() for _ in self.episodes]
        if self.mask_tracker:
            self.mask_tracker.read_masks([], [True] * self.env.num_envs)

    def matches_env(self) -> bool:
        """Return whether no stepping method has been replaced or restored since this object was built."""
        return not self._has_stock_class or self.is_direct == self._attribute_names.isdisjoint(_STEP_METHODS)

    def has_float_rows(self) -> bool:
        """Return whether :meth:`step` gives a contiguous row of float32 and a float32 reward per environment."""
        if not (self._is_unwrapped and None in self._inner.buf_obs):
            return False
        observations = self._inner.buf_obs[None]  # type: ignore[index]
        return observations.ndim == 2 and observations.dtype == self._inner.buf_rews.dtype == np.float32

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        """Step the environments. The next step may overwrite the rewards, the dones and the list of infos."""
        if self._is_unwrapped:
            return self._step_envs(actions)
        if not self.is_direct:
            return self.env.step(actions)
        self._inner.step_wait = self._step_wait  # type: ignore[method-assign]  # the wrappers above it run unchanged
        try:
            return self.env.step(actions)
        finally:
            del self._inner.step_wait

    def _step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self._step_envs(self._inner.actions)
        return observations, rewards.copy(), dones.copy(), infos.copy()

    def _step_envs(self, actions: np.ndarray) -> VecEnvStepReturn:
        inner = self._inner
        observations, rewards, dones, infos = inner.buf_obs.get(None), inner.buf_rews, inner.buf_dones, inner.buf_infos  # type: ignore[call-overload]
        inner.actions = actions
        for index, env in enumerate(inner.envs):
            observation, rewards[index], terminated, truncated, info = env.step(actions[index])
            if info:  # An environment may reuse its objects, and a callback may keep them.
                info = {key: _copy_value(value) for key, value in info.items()}
                info["TimeLimit.truncated"] = truncated and not terminated
            else:
                info = {"TimeLimit.truncated": truncated and not terminated}
            infos[index] = info
            dones[index] = done = terminated or truncated
            if done:
                info["terminal_observation"] = _copy_value(observation)
                if self.mask_tracker and self.mask_tracker.reads_inner_method and not terminated:
                    info[FINAL_MASK] = np.array(env.get_wrapper_attr("action_masks")())
                observation, inner.reset_infos[index] = env.reset()
            if observations is None:
                inner._save_obs(index, observation)
            else:
                observations[index] = observation
        copies = map_arrays(np.ndarray.copy, inner.buf_obs) if observations is None else observations.copy()
        return copies, rewards, dones, infos

    def store_step(
        self,
        replay: Replay,
        before: Observations,
        after: Observations,
        actions: np.ndarray,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: list[dict],
        new_obs: Observations,
    ) -> None:
        """Add the last step to ``replay``, with its masks. ``new_obs`` is what :meth:`step` returned."""
        tracker, done_list = self.mask_tracker, dones.tolist()
        masks = tracker and (tracker.current, tracker.read_step_masks(done_list, infos))
        replay.add_step(before, after, actions, rewards, dones, infos)
        if masks:
            replay.add_masks(*masks)  # type: ignore[attr-defined]
        if True in done_list and isinstance(replay, IndexedReplay):
            self._drop_overwritten_transitions(replay, new_obs, infos)

    def _drop_overwritten_transitions(self, replay: IndexedReplay, new_obs: Observations, infos: list[dict]) -> None:
        """Drop a truncated transition whose last state was overwritten by an auto-reset that we could not precede.

        The reset hides the result of ``action_masks()``, and an observation in an array that the environment reuses.
        """
        for index, info in enumerate(infos):
            if not info.get("TimeLimit.truncated") or (final := info.get("terminal_observation")) is None:
                continue
            if self.mask_tracker and index in self.mask_tracker.lost_indices:
                if not replay.drop_last_transition(index):
                    raise ValueError(
                        "An episode was truncated after one step, and its reset hid the last state's action mask. "
                        f"Give the mask as a new array in info[{KEY!r}], or use a DummyVecEnv."
                    )
            elif not self.is_direct:
                equal = map_arrays(lambda new, old, index=index: np.array_equal(new[index], old), new_obs, final)
                if all(equal.values()) if isinstance(equal, dict) else equal:
                    replay.drop_last_transition(index)
