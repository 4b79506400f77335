"""Recipes and variants, as data. :class:`Recipe` lists the fields."""

import math
from collections.abc import Mapping
from typing import Any

import psutil
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch.optim import AdamW

from ..agent.checks import check_name
from .algorithms import get_algorithms_by_name, get_default_settings
from .settings import EnvLike, Recipe

# Below this budget, a built-in recipe evaluates on fewer episodes, down to these counts.
FULL_EVALUATION_STEPS = 30_000
MIN_EPISODE_COUNTS = {"n_eval_episodes": 3, "n_final_episodes": 10, "score_episodes": 10}
ATARI_TRANSITION_BYTES = 7_500  # in a FrameReplayBuffer

LESSON1 = Recipe(
    name="lesson1",
    max_episode_steps=200,
    total_episodes=300,
    net_arch=[64, 64],
    agent={
        "he_init": True,
        "loss": "mse",
        "learning_rate": 1e-3,
        "max_grad_norm": None,
        "gamma": 0.99,
        "train_freq": 1,
        "learning_starts": 500,
        "batch_size": 64,
        "buffer_size": 10_000,
        "target_update_interval": 200,
        # max(0.05, 1 - episode / 100) reaches its floor at episode 95.
        "exploration_episodes": 95,
        "exploration_final_eps": 0.05,
    },
    score_episodes=50,
    collapse_below=100,
    eval_every_episodes=20,
    n_eval_episodes=5,
)

LESSON2 = Recipe(
    name="lesson2",
    total_timesteps=200_000,
    net_arch=[128, 128],
    agent={
        "double": True,
        "loss": "mse",
        "learning_rate": 2.5e-4,
        "max_grad_norm": None,
        "gamma": 0.99,
        "train_freq": 10,
        "learning_starts": 10_000,
        "batch_size": 128,
        "buffer_size": 10_000,
        "target_update_interval": 500,
        "exploration_steps": 100_000,
        "exploration_final_eps": 0.05,
    },
    score_greedy=True,
    score_episodes=20,
    collapse_below=250,
    eval_freq=20_000,
    n_eval_episodes=10,
)

# It has no LayerNorm, with which some seeds never find one of Taxi's destinations.
STEADY = Recipe(
    name="steady",
    total_timesteps=30_000,
    net_arch=[128, 128],
    final_learning_rate=0.0,
    decay_power=2,  # large steps find a policy early, and small ones keep it
    agent={
        "double": True,
        "dueling": True,
        "scale_inputs": True,
        "scale_rewards": True,
        "count_based": True,
        "persistent": True,
        "n_steps": 3,
        "loss": "mse",
        "learning_rate": 3e-3,
        "max_grad_norm": None,
        "gamma": 0.995,
        "train_freq": 1,
        "learning_starts": 500,
        "batch_size": 32,
        "buffer_size": 100_000,
        "target_update_interval": 30,  # a reward reaches three steps further back with each update
        # Nearly greedy for the last third, since a three-step return takes in the cost of the random actions in it.
        "exploration_fraction": 0.65,
        "exploration_initial_eps": 0.4,
        "exploration_final_eps": 0.01,
    },
    score_greedy=True,
    score_episodes=100,
    collapse_below=250,
    eval_freq=2_500,
    n_eval_episodes=10,
)

# The plain agent of this recipe is the baseline of the add-one-part study.
PLAIN = Recipe(
    name="plain",
    total_timesteps=30_000,
    net_arch=[64, 64],
    agent={
        "loss": "mse",
        "learning_rate": 1e-3,
        "train_freq": 1,
        "learning_starts": 500,
        "batch_size": 64,
        "buffer_size": 100_000,
        "target_update_interval": 200,
        "exploration_steps": 5_000,
    },
    score_greedy=True,
    score_episodes=20,
    collapse_below=250,
    n_eval_episodes=5,
    n_final_episodes=20,
)
RAINBOW_PARTS = {"double": True, "dueling": True, "prioritized": True, "n_steps": 3, "distributional": True}

ATARI = Recipe(
    name="atari",
    env="ale_py:PongNoFrameskip-v4",
    atari=True,
    policy="CnnPolicy",
    total_timesteps=10_000_000,
    agent={
        # The paper sums the loss over a batch of 32 and SB3 averages it, so its 0.01 shrinks with the squared gradient.
        "policy_kwargs": {
            "optimizer_class": RMSpropTFLike,
            "optimizer_kwargs": {"alpha": 0.95, "eps": 0.01 / 32**2, "centered": True},
        },
        "learning_rate": 2.5e-4,
        "max_grad_norm": None,
        "train_freq": 4,
        "learning_starts": 50_000,
        "batch_size": 32,
        "buffer_size": 1_000_000,  # `get_recipe` lowers it on a machine with less than 15 GB
        "target_update_interval": 10_000,
        "exploration_steps": 1_000_000,
        "exploration_final_eps": 0.1,
    },
    score_greedy=True,
    score_episodes=10,
    eval_freq=250_000,
    n_eval_episodes=5,
    n_final_episodes=10,
)

PIXELS = Recipe(
    name="pixels",
    env="ale_py:PongNoFrameskip-v4",
    pixels=True,
    policy="CnnPolicy",
    net_arch=[256],
    n_envs=16,
    total_timesteps=400_000,
    final_learning_rate=1e-4,
    decay_power=2,
    agent={
        "munchausen": True,
        "small_output_init": True,
        "prioritized": True,
        "priority_alpha": 0.5,
        "dueling": True,
        "layer_norm": True,
        "initial_n_steps": 10,  # long returns spread the first rewards fast, and short ones are less biased
        "n_steps": 3,
        "initial_gamma": 0.98,
        "gamma": 0.99,
        "policy_kwargs": {"optimizer_class": AdamW, "optimizer_kwargs": {"eps": 3e-5, "weight_decay": 0.1}},
        "learning_rate": 2e-3,
        "train_freq": 1,  # one update for each step of the 16 environments
        "learning_starts": 5_000,
        "batch_size": 64,
        "buffer_size": 100_000,
        "target_update_interval": 1_600,
        "exploration_steps": 25_000,
        "exploration_final_eps": 0.01,
    },
    score_greedy=True,
    score_episodes=10,
    eval_freq=50_000,
    n_eval_episodes=5,
    n_final_episodes=10,
)

RECIPES = {
    recipe.name: recipe
    for recipe in (LESSON1, LESSON2, STEADY, PLAIN, PLAIN.change(name="rainbow", **RAINBOW_PARTS), ATARI, PIXELS)
}

_NO_TARGET = {"target_network": False, "double": False}  # double DQN needs two networks
_NO_REPLAY = {"replay": False, "prioritized": False}
VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "no-target": _NO_TARGET,
    "no-replay": _NO_REPLAY,
    "neither": _NO_TARGET | _NO_REPLAY,
    "double": {"double": True},
    "no-double": {"double": False},
    "timeout-bug": {"timeout_bug": True},
    "dueling": {"dueling": True},
    "prioritized": {"prioritized": True},
    "n-steps": {"n_steps": 3},
    "distributional": {"distributional": True},
    "rainbow": RAINBOW_PARTS,
    "layer-norm": {"layer_norm": True},
}

type RecipeLike = str | Recipe | Mapping[str, Any]
type VariantLike = str | Recipe | Mapping[str, Any]


def get_named_variant(name: str) -> dict[str, Any]:
    """Return the settings of a variant, of an algorithm's name or ``module:Class``, or of several joined by ``+``."""
    settings: dict[str, Any] = {}
    for part in map(str.strip, str(name).split("+")):
        if part in VARIANTS:
            settings |= VARIANTS[part]
        elif ":" in part or part.lower() in map(str.lower, get_algorithms_by_name()):
            settings["algorithm"] = part
        else:
            check_name("variant", part, VARIANTS)
    return settings


def get_recipe(
    recipe: RecipeLike, variant: VariantLike = "full", env: EnvLike | None = None, **overrides: Any
) -> Recipe:
    """Return ``recipe`` changed first by ``env`` and ``overrides``, and then by ``variant``.

    :param recipe: A name from ``RECIPES``, a :class:`Recipe`, or a dict of settings.
    :param variant: As for :func:`get_named_variant`, a dict of settings, or a whole :class:`Recipe` to use instead.
    """
    is_built_in = isinstance(recipe, str) and not isinstance(variant, Recipe)
    if isinstance(recipe, Mapping):
        recipe = Recipe().change(**recipe)
    elif not isinstance(recipe, Recipe):
        check_name("recipe", recipe, RECIPES)
        recipe = RECIPES[recipe]
    if isinstance(variant, Recipe):
        recipe, variant = variant, {}
    elif not isinstance(variant, Mapping):
        variant = get_named_variant(variant)
    result = recipe.change(**overrides, **({} if env is None else {"env": env})).change(**variant)
    if "algorithm" in variant:  # It dropped the recipe's settings, but those asked for by name still hold.
        accepted_names = {
            "final_learning_rate",
            "decay_power",
            *get_default_settings(result.algorithm),
        } - variant.keys()
        result = result.change(**{name: value for name, value in overrides.items() if name in accepted_names})
    result.check()
    explicit_names = {*overrides, *variant}
    return _shrink_buffer(_shrink_evaluation(result, explicit_names), explicit_names) if is_built_in else result


def _shrink_buffer(recipe: Recipe, explicit_names: set[str]) -> Recipe:
    """Unless ``buffer_size`` is in ``explicit_names``, limit an Atari buffer to half of the machine's memory."""
    if not recipe.atari or "buffer_size" in explicit_names or "buffer_size" not in recipe.agent:
        return recipe
    max_size = psutil.virtual_memory().total // 2 // ATARI_TRANSITION_BYTES // 10_000 * 10_000
    return recipe.change(buffer_size=min(recipe.agent["buffer_size"], max_size))


def _shrink_evaluation(recipe: Recipe, explicit_names: set[str]) -> Recipe:
    """Scale the episode counts that are not in ``explicit_names`` by (budget / ``FULL_EVALUATION_STEPS``) ** 2."""
    scale = ((recipe.total_timesteps or math.inf) / FULL_EVALUATION_STEPS) ** 2
    if scale >= 1:
        return recipe
    # A score from training episodes costs no further steps.
    fixed = explicit_names if recipe.scores_greedily else {*explicit_names, "score_episodes"}
    counts = {
        name: (getattr(recipe, name), minimum) for name, minimum in MIN_EPISODE_COUNTS.items() if name not in fixed
    }
    return recipe.change(
        **{name: min(count, max(minimum, round(count * scale))) for name, (count, minimum) in counts.items()}
    )
