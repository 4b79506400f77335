"""AtariVecEnv: an SB3 ``VecEnv`` on ALE's C++ vector environment."""

import secrets
import time
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

FRAME_SKIP = 4
STACK_SIZE = 4
FRAME_SIZE = 84
SCREEN_SHAPE = (210, 160)
# With sticky actions, the emulator ignores FIRE for one step in 0.4% of lives, and for two steps in 0.002%.
FIRE_STEP_COUNT = 2
_MINIMUMS = {"n_envs": 1, "max_num_frames_per_episode": 1, "noop_max": 0, "random_start_steps": 0, "n_threads": 0}


def find_ale_spec(env_id: str) -> gym.envs.registration.EnvSpec | None:
    """Return the spec of ``env_id`` if it names an ALE game, and otherwise ``None``."""
    name = env_id.removeprefix("ale_py:")
    if name not in gym.registry and find_spec("ale_py"):
        import ale_py  # noqa: F401  # importing it registers the games

    spec = gym.registry.get(name)
    return spec if spec and spec.entry_point == "ale_py.env:AtariEnv" else None


class AtariVecEnv(VecEnv):
    """Atari games with DQN's preprocessing, emulated on C++ threads between ``step_async`` and ``step_wait``.

    An observation is a stack of four 84 x 84 grey frames, channels first, padded with zeros at the start of an episode.
    A step lasts four frames. If the game has a FIRE action, it replaces the first two actions of each life.
    ``info["episode"]`` has the unclipped score of each whole game, as from a ``Monitor`` under SB3's ``AtariWrapper``.
    A copy or an unpickled instance has the same arguments and new emulators, and must be reset.

    :param env_id: An ALE id, such as ``"ALE/Pong-v5"`` or ``"PongNoFrameskip-v4"``.
    :param n_envs: The number of games.
    :param terminal_on_life_loss: End the episode at a lost life. The game continues in the next episode.
    :param clip_reward: Replace each reward with its sign.
    :param noop_max: Start each game with a random number of no-op frames below this value.
    :param random_start_steps: Replace this many actions with random ones before a game's first FIRE. Without sticky
        actions, a deterministic policy otherwise plays at most ``noop_max`` different games.
    :param repeat_action_probability: The probability of a sticky action. By default that of ``env_id``.
    :param full_action_space: Use all 18 actions, and not only those that the game reads.
    :param max_num_frames_per_episode: Truncate a game after this many frames.
    :param n_threads: The number of emulator threads. By default one per game, up to the number of CPUs.
    :param render_mode: ``"rgb_array"`` renders the screens in colour, which doubles the cost of a step.
    :ivar arguments: The values of these parameters, by name.
    """

    def __init__(
        self,
        env_id: str,
        n_envs: int = 1,
        *,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        noop_max: int = 30,
        random_start_steps: int = 0,
        repeat_action_probability: float | None = None,
        full_action_space: bool = False,
        max_num_frames_per_episode: int = 108_000,
        n_threads: int = 0,
        render_mode: str | None = None,
    ) -> None:
        self.arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        if not find_spec("ale_py"):
            raise ModuleNotFoundError("AtariVecEnv requires ale-py. Run: pip install ale-py")
        import ale_py

        self.spec = find_ale_spec(env_id)
        if self.spec is None:
            raise ValueError(f"env_id={env_id!r} is not an ALE id, such as 'ALE/Pong-v5' or 'PongNoFrameskip-v4'.")
        if repeat_action_probability is None:
            repeat_action_probability = self.spec.kwargs["repeat_action_probability"]
        if not 0 <= repeat_action_probability <= 1:
            raise ValueError(f"repeat_action_probability={repeat_action_probability!r} must be between 0 and 1.")
        for name, minimum in _MINIMUMS.items():
            if not isinstance(value := self.arguments[name], int | np.integer) or value < minimum:
                raise ValueError(f"{name}={value!r} must be an integer of at least {minimum}.")
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode={render_mode!r} must be None or 'rgb_array'.")

        # Gymnasium's AtariVectorEnv around this class would change the metadata of every other vector environment.
        # Its own life and FIRE options are off: they restart the game, and press FIRE for only one frame per game.
        interface: Any = ale_py.ALEVectorInterface  # its type stubs do not match it
        make_emulator = partial(
            interface,
            rom_path=ale_py.roms.get_rom_path(self.spec.kwargs["game"]),
            num_envs=n_envs,
            frame_skip=FRAME_SKIP,
            stack_num=1,
            maxpool=True,
            noop_max=noop_max,
            use_fire_reset=False,
            episodic_life=False,
            life_loss_info=False,
            reward_clipping=False,
            max_episode_steps=max_num_frames_per_episode,
            repeat_action_probability=repeat_action_probability,
            full_action_space=full_action_space,
            num_threads=n_threads,
            autoreset_mode="SameStep",
        )
        self._emulators = [make_emulator(img_height=FRAME_SIZE, img_width=FRAME_SIZE, grayscale=True)]
        if render_mode:  # ALE's vector environment cannot render, so a second one plays the same games in colour
            self._emulators.append(
                make_emulator(img_height=SCREEN_SHAPE[0], img_width=SCREEN_SHAPE[1], grayscale=False)
            )
        self.action_meanings = [action.name for action in self._emulators[0].get_action_set()]
        self.terminal_on_life_loss, self.clip_reward = terminal_on_life_loss, clip_reward
        self.random_start_steps, self.render_mode = random_start_steps, render_mode
        self.stack_size = STACK_SIZE
        self.max_episode_steps = -(-max_num_frames_per_episode // FRAME_SKIP)
        self._generators: list[np.random.Generator] = []
        self._step_pending = False
        self._start_time = time.time()
        observation_space = gym.spaces.Box(0, 255, (STACK_SIZE, FRAME_SIZE, FRAME_SIZE), np.uint8)
        super().__init__(n_envs, observation_space, gym.spaces.Discrete(len(self.action_meanings)))
        self.seed(secrets.randbits(31))  # the emulator for rendering must get the same seed as the other
        self.metadata["render_fps"] = 60 // FRAME_SKIP  # type: ignore[assignment]

    def __reduce__(self) -> tuple[partial[AtariVecEnv], tuple[()]]:
        return partial(type(self), **self.arguments), ()

    def reset(self) -> np.ndarray:
        """Start a new game in every environment, whatever lives remain."""
        if not self._emulators:
            raise RuntimeError("reset() was called on a closed AtariVecEnv.")
        if self._step_pending:
            self.step_wait()
        if self._seeds[0] is not None:
            self._generators = [np.random.default_rng(seed) for seed in self._seeds]
        emulator_seeds = [-1 if seed is None else int(seed) % 2**31 for seed in self._seeds]  # -1 does not reseed
        self._reset_seeds()
        results = [emulator.reset(list(range(self.num_envs)), emulator_seeds) for emulator in self._emulators]
        (frames, info), self._screens = results[0], results[-1][0]
        self._lives = info["lives"]
        self._scores, self._game_steps, self._life_steps = np.zeros((3, self.num_envs), np.int64)
        self._stacks = np.zeros((self.num_envs, STACK_SIZE, FRAME_SIZE, FRAME_SIZE), np.uint8)
        self._stacks[:, -1:] = frames
        return self._stacks.copy()

    def step_async(self, actions: np.ndarray) -> None:
        """Start the emulators and return at once."""
        # The emulator deadlocks on an invalid action or an unpaired call.
        if not self._generators or self._step_pending:
            raise RuntimeError("step_async() requires an open AtariVecEnv after reset() or step_wait().")
        array, action_count = np.asarray(actions).reshape(-1), len(self.action_meanings)
        is_integer_vector = len(array) == self.num_envs and array.dtype.kind in "iu"
        if not is_integer_vector or array.min() < 0 or array.max() >= action_count:
            raise ValueError(f"actions={actions!r} must be {self.num_envs} integers from 0 to {action_count - 1}.")
        actions = array.astype(np.int64)
        if "FIRE" in self.action_meanings:
            actions[self._life_steps < FIRE_STEP_COUNT] = self.action_meanings.index("FIRE")
        for index in np.flatnonzero(self._game_steps < self.random_start_steps):
            actions[index] = self._generators[index].integers(action_count)
        for emulator in self._emulators:
            emulator.send(actions.tolist(), [1.0] * self.num_envs)
        self._step_pending = True

    def step_wait(self) -> VecEnvStepReturn:
        """Wait for the emulators, and return the step's results."""
        if not self._step_pending:
            raise RuntimeError("step_wait() requires a preceding step_async().")
        self._step_pending = False
        results = [emulator.recv() for emulator in self._emulators]
        (frames, points, terminated, truncated, info), self._screens = results[0], results[-1][0]
        game_over, lives = terminated | truncated, info["lives"]
        life_lost = (lives > 0) & (lives < self._lives) & ~game_over  # some games run on for a few frames at 0 lives
        dones = game_over | life_lost if self.terminal_on_life_loss else game_over
        self._lives = lives
        self._scores += points
        self._game_steps += 1
        is_life_starting = game_over | life_lost | (self._game_steps <= self.random_start_steps)
        self._life_steps = np.where(is_life_starting, 0, self._life_steps + 1)

        stacks = np.concatenate([self._stacks[:, 1:], frames], axis=1)
        infos: list[dict[str, Any]] = [{"lives": count, "TimeLimit.truncated": False} for count in lives.tolist()]
        for index in np.flatnonzero(dones).tolist():
            terminal_observation = infos[index]["terminal_observation"] = stacks[index].copy()
            stacks[index, :-1] = 0
            if game_over[index]:  # `frames` and `lives` are already those of the next game
                terminal_observation[-1:] = info["final_obs"][index]
                infos[index] |= self._finish_game(index, bool(truncated[index] and not terminated[index]))
        self._stacks = stacks
        return stacks.copy(), (np.sign(points) if self.clip_reward else points).astype(np.float32), dones, infos

    def _finish_game(self, index: int, truncated: bool) -> dict[str, Any]:
        """Return the ``info`` entries of a finished game, and zero its counters."""
        elapsed = round(time.time() - self._start_time, 6)
        record = {"r": float(self._scores[index]), "l": int(self._game_steps[index]), "t": elapsed}
        self._scores[index] = self._game_steps[index] = 0
        return {"episode": record, "lives": 0, "TimeLimit.truncated": truncated}

    def close(self) -> None:
        """Stop the emulators' threads, which only their destructor does."""
        if self._step_pending:
            self.step_wait()
        self._emulators, self._generators = [], []

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self._screens[:, 0]) if self.render_mode else [None] * self.num_envs

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError(f"AtariVecEnv has no Python sub-environments on which to set {attr_name!r}.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise AttributeError(f"AtariVecEnv has no Python sub-environments on which to call {method_name!r}.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Report a ``Monitor``, so that SB3's ``evaluate_policy`` reads whole games from ``info["episode"]``."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]
