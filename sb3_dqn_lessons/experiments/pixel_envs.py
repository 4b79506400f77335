"""The preprocessing of the ``pixels`` and ``atari`` recipes."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.wrappers import FrameStackObservation, ReshapeObservation
from stable_baselines3.common.atari_wrappers import AtariWrapper

from ..atari import FIRE_STEP_COUNT, FRAME_SIZE, STACK_SIZE, AtariVecEnv, find_ale_spec
from .settings import Recipe

# With three distinct moves, as in Pong, these multiply the 30 no-op starts by 729, in 0.4 seconds of the game.
RANDOM_START_STEPS = 6
WHOLE_GAMES = {"terminal_on_life_loss": False, "clip_reward": False, "random_start_steps": RANDOM_START_STEPS}
_VEC_ENV_ARGUMENTS = {"repeat_action_probability", "full_action_space", "max_num_frames_per_episode", "render_mode"}


def get_atari_arguments(recipe: Recipe, env_id: str | None) -> dict[str, Any] | None:
    """Return the arguments of the :class:`AtariVecEnv` that runs the recipe's task, or ``None`` if none can."""
    if isinstance(recipe.env, AtariVecEnv):
        return recipe.env.arguments
    arguments = dict(recipe.env_kwargs or {})
    if not (recipe.atari or recipe.pixels) or env_id is None or find_ale_spec(env_id) is None:
        return None
    if recipe.timeout_bug or arguments.keys() - _VEC_ENV_ARGUMENTS or arguments.get("render_mode") == "human":
        return None
    limit = {"max_num_frames_per_episode": recipe.max_episode_steps} if recipe.max_episode_steps else {}
    return {"env_id": env_id, "n_envs": recipe.n_envs} | arguments | limit


def preprocess_images(env: gym.Env, recipe: Recipe, whole_games: bool) -> gym.Env:
    """Add the recipe's preprocessing, if any, to one environment.

    :param whole_games: Give an Atari game its real points and all its lives, as evaluation requires.
    """
    is_atari, skips_frames = hasattr(env.unwrapped, "ale"), getattr(env.unwrapped, "_frameskip", 1) != 1
    if recipe.atari and not is_atari:
        raise ValueError(
            "The atari preprocessing needs a game of the Arcade Learning Environment, such as env='ALE/Pong-v5', "
            f"not {env.spec.id if env.spec else type(env.unwrapped).__name__}. For other images, use the pixels recipe."
        )
    if recipe.atari and skips_frames:
        raise ValueError("The Atari preprocessing skips frames itself. Build the game with frameskip=1.")
    is_raw_game = is_atari and not skips_frames and env.observation_space == env.unwrapped.observation_space
    if recipe.atari or (recipe.pixels and is_raw_game):
        env = AtariWrapper(env, terminal_on_life_loss=not whole_games, clip_reward=not whole_games)
        env = FrameStackObservation(ScriptedStarts(env) if whole_games else env, STACK_SIZE, padding_type="zero")
        return ReshapeObservation(env, (STACK_SIZE, FRAME_SIZE, FRAME_SIZE))
    # The shape becomes (frames, channels, height, width). With three axes, SB3 would guess which holds the channels.
    return FrameStackObservation(ChannelsFirstFrame(env), STACK_SIZE) if recipe.pixels else env


class ScriptedStarts(gym.Wrapper):
    """Start each Atari game with random actions, and each further life with FIRE, as :class:`AtariVecEnv` does."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._meanings: list[str] = env.get_wrapper_attr("get_action_meanings")()

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**kwargs)
        self._lives = self.env.get_wrapper_attr("ale").lives()
        self._actions = self.np_random.integers(len(self._meanings), size=RANDOM_START_STEPS).tolist()
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(self._actions.pop() if self._actions else action)
        lives = result[-1]["lives"]
        if lives < self._lives and "FIRE" in self._meanings:
            self._actions = [self._meanings.index("FIRE")] * FIRE_STEP_COUNT
        self._lives = lives
        return result


class ChannelsFirstFrame(gym.ObservationWrapper):
    """Convert an image or grid to (channels, height, width), and shrink each side above 84 to that by averaging.

    Bytes and booleans become ``uint8``, and every other type ``float32``. Colours and the range of values are kept.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary) or len(space.shape) not in (2, 3):
            raise ValueError(
                f"The pixels recipe requires observations with 2 or 3 axes (one image or grid), got {space}. "
                "Wrap the task so that it returns only its image, or use the steady recipe for a vector."
            )
        self._is_channels_last = len(space.shape) == 3 and is_channels_last(space.shape)
        self._dtype = np.uint8 if space.dtype in (np.uint8, np.bool_) else np.float32
        low, high = (0, 255) if self._dtype is np.uint8 else (-np.inf, np.inf)
        self.observation_space = gym.spaces.Box(low, high, self.observation(np.zeros(space.shape)).shape, self._dtype)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        frame = np.array(observation, self._dtype, ndmin=3)
        frame = frame.transpose(2, 0, 1) if self._is_channels_last else frame
        if max(frame.shape[1:]) <= FRAME_SIZE:
            return frame
        size = min(frame.shape[1], FRAME_SIZE), min(frame.shape[2], FRAME_SIZE)
        resized = th.nn.functional.adaptive_avg_pool2d(th.from_numpy(frame)[None].float(), size)[0].numpy()
        return resized.round().astype(np.uint8) if self._dtype is np.uint8 else resized


def is_channels_last(shape: tuple[int, ...]) -> bool:
    """Return whether the last of three axes holds the channels: the odd one of a square image, or else the shorter."""
    first, middle, last = shape
    return first == middle or (middle != last and last <= first)
