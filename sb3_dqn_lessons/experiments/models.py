"""Build the untrained model of a recipe."""

import sys
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from ..agent.dqn import LessonDQN
from ..agent.frame_replay import FrameReplayBuffer, find_stack_size
from ..agent.pixel_network import PixelEncoder
from ..callbacks.support.checks import check_integer
from .algorithms import get_default_settings
from .environments import Environments
from .recipes import RecipeLike, VariantLike, get_recipe
from .settings import EnvLike, Recipe

MIN_IMAGE_SIZE = 32  # An observation with two axes of this length is taken for an image.


def check_seed(seed: int, recipe: Recipe) -> None:
    """Raise ``ValueError`` unless ``seed + i``, the seed of environment i, fits 32 bits for every i."""
    n_envs = recipe.env.num_envs if isinstance(recipe.env, VecEnv) else recipe.n_envs
    check_integer("seed", seed, 0, 2**32 - n_envs)


def build_model(recipe: Recipe, seed: int, share_objects: bool = True) -> BaseAlgorithm:
    """Return the untrained model of a resolved recipe.

    :param share_objects: Use the recipe's environment instance and torch modules, and not copies of them.
    """
    check_seed(seed, recipe)
    env = Environments(recipe, int(seed), share_objects).make_training_env()
    policy = recipe.policy
    if policy == "MlpPolicy" and isinstance(env.observation_space, gym.spaces.Dict):
        policy = "MultiInputPolicy"
    if isinstance(policy, str) and policy.replace("Policy", "LstmPolicy") in recipe.algorithm.policy_aliases:
        policy = policy.replace("Policy", "LstmPolicy")
    settings = recipe.get_agent_kwargs()
    if recipe.pixels or recipe.atari:
        settings |= _get_image_settings(recipe, env, settings)
    elif "features_extractor_class" not in (settings.get("policy_kwargs") or {}):
        _warn_if_image_is_flattened(recipe, env.observation_space)
    if not share_objects and "policy_kwargs" in settings:  # They may contain a torch module.
        settings["policy_kwargs"] = deepcopy(settings["policy_kwargs"])
    try:
        model = recipe.algorithm(policy, env, seed=int(seed), **settings)
    except (AssertionError, RuntimeError, TypeError) as error:  # SB3 and torch reject a setting with these.
        raise ValueError(f"Cannot build {recipe.algorithm.__name__} with these settings: {error}") from error
    if isinstance(buffer := getattr(model, "replay_buffer", None), FrameReplayBuffer):
        gigabytes = buffer.pool.capacity * buffer.pool.frame_size * buffer.pool.dtype.itemsize / 1e9
        if gigabytes > 1:  # The system commits the memory as it is filled.
            message = f"The replay buffer will take {gigabytes:.1f} GB when full. A lower buffer_size takes less."
            print(message, file=sys.stderr)
    return model


def _get_image_settings(recipe: Recipe, env: VecEnv, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the features extractor and the replay buffer for preprocessed images, unless ``settings`` has others."""
    added: dict[str, Any] = {}
    if recipe.pixels and "features_extractor_class" not in (policy_kwargs := settings.get("policy_kwargs") or {}):
        added["policy_kwargs"] = {"features_extractor_class": PixelEncoder, "normalize_images": False} | policy_kwargs
    # LessonDQN selects the buffer itself. SB3's algorithms leave n-step returns to a buffer that they are given.
    is_stock = issubclass(recipe.algorithm, OffPolicyAlgorithm) and not issubclass(recipe.algorithm, LessonDQN)
    has_buffer = any(map(settings.get, ["replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"]))
    if is_stock and not has_buffer and (stack_size := find_stack_size(env)):
        values = get_default_settings(recipe.algorithm) | settings
        kwargs = {"stack_size": stack_size, "n_steps": values["n_steps"], "gamma": values["gamma"]}
        added |= {"replay_buffer_class": FrameReplayBuffer, "replay_buffer_kwargs": kwargs, "n_steps": 1}
    return added


def _warn_if_image_is_flattened(recipe: Recipe, space: gym.Space) -> None:
    if recipe.policy == "MlpPolicy" and sum(size >= MIN_IMAGE_SIZE for size in space.shape or ()) >= 2:
        warnings.warn(
            f"The {recipe.name} recipe flattens observations of shape {space.shape} into a vector. For images, use "
            "the pixels recipe: train('pixels', env=...).",
            skip_file_prefixes=(str(Path(__file__).parents[1]),),
        )


def make_model(
    recipe: RecipeLike = "lesson1",
    env: EnvLike | None = None,
    seed: int = 0,
    variant: VariantLike = "full",
    **overrides: Any,
) -> Any:
    """Return an untrained model of the recipe's ``algorithm``, by default a :class:`LessonDQN`, in its environment.

    :param recipe: A recipe's name, a :class:`Recipe`, or a dict of settings.
    :param env: An id, a factory, an environment or a ``VecEnv``, which replaces the recipe's task and time limit.
    :param seed: Determines the initial weights, exploration, replay sampling and the start states.
    :param variant: A variant's name, several joined by ``+``, or a dict of settings.
    :param overrides: Fields of :class:`Recipe` and arguments of the algorithm.
    """
    return build_model(get_recipe(recipe, variant, env, **overrides), seed)
