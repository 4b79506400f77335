"""Each variant of each recipe does what its name says, as seen from outside the agent."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from toys import Counter

from sb3_dqn_lessons import make_model
from sb3_dqn_lessons.experiments.recipes import RECIPES, VARIANTS

RAINBOW = {"double": True, "dueling": True, "prioritized": True, "n_steps": 3, "distributional": True}
NO_TARGET, NO_REPLAY = {"target": False, "double": False}, {"replay": False, "prioritized": False}
PLAIN = dict.fromkeys([*RAINBOW, "layer_norm", "timeout_bug"], False) | {"n_steps": 1, "replay": True, "target": True}
OF_RECIPE = {
    "lesson1": {},
    "lesson2": {"double": True},
    "steady": {"double": True, "dueling": True, "n_steps": 3},
    "plain": {},
    "rainbow": RAINBOW,
}
OF_VARIANT = {
    "full": {},
    "no-target": NO_TARGET,
    "no-replay": NO_REPLAY,
    "neither": NO_TARGET | NO_REPLAY,
    "double": {"double": True},
    "no-double": {"double": False},
    "timeout-bug": {"timeout_bug": True},
    "dueling": {"dueling": True},
    "prioritized": {"prioritized": True},
    "n-steps": {"n_steps": 3},
    "distributional": {"distributional": True},
    "rainbow": RAINBOW,
    "layer-norm": {"layer_norm": True},
}
STEPS = 140


def detect_switches(model):
    """Infer the switches from what the trained model samples, computes and stores, without reading them."""
    rng, replay = np.random.default_rng(0), model._get_plan().replay
    indices = model.replay_indices(STEPS, 50_000 if model.replay else 32, rng)
    in_order = np.array_equal(indices, np.arange(STEPS - 32, STEPS))
    counts = np.bincount(indices, minlength=STEPS)
    batch = replay.get_batch(np.arange(STEPS), model.n_steps, model.gamma)
    hidden, last = (layers := [m for m in model.q_net.modules() if isinstance(m, th.nn.Linear)])[0], layers[-1]
    groups, atoms = (last.out_features // 51, 51) if last.out_features > 3 else (last.out_features, 1)

    before = model.q_values(batch.observations)
    hidden.weight.data *= 3
    hidden.bias.data *= 3
    ignores_scale = np.allclose(model.q_values(batch.observations), before, rtol=1e-3, atol=1e-3 * abs(before).max())

    # The online network is made to prefer action 0 and the target network action 1, each with values of its own.
    for network, best_action, size in (model.q_net, 0, 1.0), (model.q_net_target, 1, 5.0):
        final = [m for m in network.modules() if isinstance(m, th.nn.Linear)][-1]
        final.weight.data.zero_()
        final.bias.data.zero_()
        final.bias.data[(best_action + 1) * atoms - 1] = size
    state = th.as_tensor(batch.next_observations[:1])
    online, target = (network(state)[0].detach().numpy() for network in (model.q_net, model.q_net_target))
    targets = model._compute_targets(model._get_plan(), batch._replace(rewards=0 * batch.rewards))[1]
    mean = targets[0] @ model.q_net.q_net[-1].atoms.numpy() if atoms > 1 else targets[0]
    used = np.isclose(mean / batch.discounts[0], [online.max(), target.max(), target[0]], rtol=1e-3).tolist()
    assert sum(used) == 1
    return {
        "replay": not in_order,
        "prioritized": not in_order and counts.std() > 2 * np.sqrt(counts.mean()),
        "target": not used[0],
        "double": used[2],
        "n_steps": int(batch.next_observations[0, 0] - batch.observations[0, 0]),
        "timeout_bug": bool(batch.terminated.any()),
        "dueling": groups == 3,
        "distributional": atoms > 1,
        "layer_norm": ignores_scale,
    }


def test_every_recipe_and_variant_is_covered():
    assert (OF_RECIPE.keys() | {"atari", "pixels"}, OF_VARIANT.keys()) == (RECIPES.keys(), VARIANTS.keys())


@pytest.mark.parametrize("variant", OF_VARIANT)
@pytest.mark.parametrize("recipe", OF_RECIPE)
def test_a_variant_changes_what_it_names_and_nothing_else(recipe, variant):
    def make_env():
        return gym.wrappers.TransformReward(Counter(), lambda total: float(total % 5) ** 3)

    model = make_model(recipe, make_env, variant=variant, learning_starts=40, batch_size=32, train_freq=1).learn(STEPS)
    assert model._n_updates == 100
    assert detect_switches(model) == PLAIN | OF_RECIPE[recipe] | OF_VARIANT[variant]
