import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from torch.nn import functional as F

from sb3_dqn_lessons.agent import rules
from sb3_dqn_lessons.agent.compiled import simd, sum_tree
from sb3_dqn_lessons.agent.compiled.batches import compute_value_loss
from sb3_dqn_lessons.agent.compiled.categorical import (
    compute_distribution_loss,
    compute_expected_values,
    compute_target_distributions,
    expand_support,
)
from sb3_dqn_lessons.agent.networks import Dueling

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def to_float32(values):
    return np.array(values, np.float32)


def compute_td_loss(q, actions, rewards, discounts, next_q, selector, weights, huber):
    targets = rules.td_target(rewards, discounts, rules.select_bootstrap_values(next_q, selector))
    return compute_value_loss(q, actions, targets, weights, huber, 1.0)


def compute_categorical_loss(logits, actions, rewards, discounts, next_logits, selector, weights, atoms):
    best = compute_expected_values(selector, atoms).argmax(1)
    targets, outside = compute_target_distributions(next_logits, best, rewards, discounts, atoms)
    return *compute_distribution_loss(logits, actions, targets, weights, atoms), outside


def test_the_rules_are_plain_python_in_any_dtype():
    assert rules.td_target(1, 0.99, 11) == pytest.approx(11.89)
    values = rules.select_bootstrap_values(np.array([[1 + 1e-12, 0.0]]), np.array([[1, 0]]))
    assert (values.dtype, values[0]) == (np.float64, 1 + 1e-12)
    assert (rules.compute_huber_loss(-3.0), rules.compute_huber_loss(0.5), rules.compute_squared_loss(-3.0)) == (
        (2.5, -1),
        (0.125, 0.5),
        (9, -6),
    )
    assert rules.project_distribution(np.array([0, 0, 1.0]), 0.25, 0.5, np.arange(3.0)).tolist() == [0, 0.75, 0.25]


def test_epsilon_is_shared_evenly_among_the_legal_actions():
    q = np.tile([0, -np.inf, 5, 1], (1000, 1))
    actions = rules.select_epsilon_greedy(q, 0.3, (np.arange(1000) + 0.5) / 1000)
    assert np.bincount(actions).tolist() == [100, 0, 800, 100]


def test_matching_distribution_has_the_lowest_priority():
    targets, fits = to_float32([[1 / 3] * 3, [1, 0, 0]]), to_float32([[1 / 3] * 3, [0.6, 0.2, 0.2]])
    errors = compute_distribution_loss(
        np.log(fits), np.zeros(2, int), targets, to_float32([1, 1]), to_float32([0, 1, 2])
    )[3]
    np.testing.assert_allclose(errors, stats.entropy(targets, fits, axis=1), atol=1e-6)
    assert errors[0] < errors[1]


def test_the_lessons_example_has_target_11_89_and_lowers_12():
    loss, mean_q, gradient, errors = compute_td_loss(
        to_float32([[12, 5]]),
        np.array([0]),
        to_float32([1]),
        to_float32([0.99]),
        to_float32([[3, 11]]),
        to_float32([[3, 11]]),
        to_float32([1]),
        False,
    )
    assert (loss, mean_q, errors[0]) == pytest.approx((0.11**2, 12, 0.11), rel=1e-4)
    np.testing.assert_allclose(gradient, [[0.22, 0]], rtol=1e-4)


def test_double_dqn_bootstraps_from_the_action_of_the_selector():
    next_q, selector = to_float32([[2, 100]]), to_float32([[7, 6]])
    errors = compute_td_loss(
        to_float32([[0, 0]]),
        np.array([1]),
        to_float32([1]),
        to_float32([0.5]),
        next_q,
        selector,
        to_float32([1]),
        False,
    )[3]
    assert errors[0] == 2


@seeded
@given(st.integers(1, 70), st.integers(1, 9), st.booleans())
def test_loss_and_gradient_match_autograd(n, n_actions, huber):
    rng = np.random.default_rng(n)
    q, next_q, selector = to_float32(rng.normal(size=(3, n, n_actions)))
    actions, (rewards, discounts, weights) = rng.integers(n_actions, size=n), to_float32(rng.random((3, n)))
    loss, _, gradient, _ = compute_td_loss(q, actions, rewards, discounts, next_q, selector, weights, huber)
    leaf, rows = th.tensor(q, requires_grad=True), np.arange(n)
    target = th.tensor(rewards + discounts * next_q[rows, selector.argmax(1)])
    expected = (
        th.tensor(weights) * (F.smooth_l1_loss if huber else F.mse_loss)(leaf[rows, actions], target, reduction="none")
    ).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, leaf.grad, atol=1e-6)


def test_projection_by_hand():
    # All the mass is on 2. It moves to 0.25 + 0.5 * 2 = 1.25, which is shared 3 to 1 between the atoms 1 and 2.
    next_logits = to_float32([[-50, -50, 50]])
    loss, mean_q, gradient, _, outside = compute_categorical_loss(
        to_float32([[0, 0, 0]]),
        np.array([0]),
        to_float32([0.25]),
        to_float32([0.5]),
        next_logits,
        next_logits,
        to_float32([1]),
        to_float32([0, 1, 2]),
    )
    np.testing.assert_allclose(gradient[0], 1 / 3 - np.array([0, 0.75, 0.25]), atol=1e-6)
    assert (loss, mean_q, outside) == pytest.approx((np.log(3), 1, 0))


@seeded
@given(st.integers(1, 20), st.integers(1, 4), st.integers(2, 60))
def test_categorical_rule_matches_autograd(n, n_actions, n_atoms):
    rng, rows = np.random.default_rng(n), np.arange(n)
    logits, next_logits, selector = to_float32(3 * rng.normal(size=(3, n, n_actions, n_atoms)))
    atoms, actions = to_float32(np.linspace(-2, 5, n_atoms)), rng.integers(n_actions, size=n)
    rewards, discounts, weights = (
        to_float32(rng.normal(0, 3, n)),
        to_float32(rng.choice([0, 0.9, 1], n)),
        to_float32(rng.random(n)),
    )
    flat = [array.reshape(n, -1) for array in (logits, next_logits, selector)]
    loss, _, gradient, _, _ = compute_categorical_loss(
        flat[0], actions, rewards, discounts, flat[1], flat[2], weights, atoms
    )

    selector_q_values = special.softmax(selector, 2) @ atoms
    moved = np.clip(rewards[:, None] + discounts[:, None] * atoms, -2, 5)
    tents = np.clip(1 - abs(moved[:, :, None] - atoms) / (atoms[1] - atoms[0]), 0, 1)
    target = np.einsum("ij,ijk->ik", special.softmax(next_logits, 2)[rows, selector_q_values.argmax(1)], tents)
    leaf = th.tensor(logits, requires_grad=True)
    expected = (th.tensor(weights) * F.cross_entropy(leaf[rows, actions], th.tensor(target), reduction="none")).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)
    np.testing.assert_allclose(gradient, leaf.grad.flatten(1), atol=2e-5)
    np.testing.assert_allclose(compute_expected_values(flat[2], atoms), selector_q_values, atol=1e-5)


def test_the_support_grows_to_what_the_rewards_allow_and_then_stays():
    atoms, rewards, discounts = to_float32([0, 0.5, 1]), to_float32([1, -4]), to_float32([0.9, 0])
    assert expand_support(atoms, rewards, discounts)
    np.testing.assert_allclose(atoms, [-4, 3, 10], rtol=1e-5)
    assert not expand_support(atoms, rewards, discounts)


def test_dueling_by_hand():
    assert Dueling(1)(th.tensor([[1.0, 3.0, 10.0]])).tolist() == [[9, 11]]


def test_priorities_by_hand():
    tree = sum_tree.build_tree(np.array([1.0, 0, 3]), max_priority=3)
    slots = sum_tree.sample_slots(tree, np.full(4, 0.5))
    weights = sum_tree.compute_importance_weights(tree, slots, 0.5)
    assert slots.tolist() == [0, 2, 2, 2]
    np.testing.assert_allclose(weights, [1, 3**-0.5, 3**-0.5, 3**-0.5], rtol=1e-6)
    sum_tree.update_priorities(tree, np.array([0]), to_float32([25]), 0.5)
    sum_tree.set_max_priority(tree, 1, 1)
    np.testing.assert_allclose(tree[[1, 4, 5, 6]], [13, 5, 5, 3], rtol=1e-6)


@pytest.mark.parametrize("size", [2, 5, 64, 100])
def test_samples_follow_the_priorities_and_never_reach_an_empty_slot(size):
    rng = np.random.default_rng(size)
    tree, errors = sum_tree.build_tree(np.zeros(size + 3), 1), to_float32(rng.uniform(0.2, 3, size))
    sum_tree.update_priorities(tree, np.arange(size), errors, 0.6)
    slots = np.concatenate([sum_tree.sample_slots(tree, rng.random(1)) for _ in range(3000)])
    expected = errors.astype(float) ** 0.6
    assert stats.chisquare(np.bincount(slots, minlength=size), expected / expected.sum() * 3000).pvalue > 0.001
    assert sum_tree.sample_slots(tree, np.ones(1)) == size - 1


@seeded
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 150), st.booleans(), st.sampled_from([1, 0.5, 0]))
def test_matmul_and_transpose_match_numpy_and_stay_in_bounds(m, k, n, add, fraction):
    rng = np.random.default_rng(m)
    a, b, padded = (
        to_float32(rng.normal(size=(k, m))).T,
        to_float32(rng.normal(size=(k, n))),
        np.ones((m + 9, n + 17), np.float32),
    )
    expected = padded.copy()
    rows, terms = (np.flatnonzero(rng.random(size) < fraction) for size in (m, k))
    expected[rows, :n] = a[rows][:, terms] @ b[terms] + add
    simd.matmul(padded[:m, :n], a, b, rows, terms, add)
    np.testing.assert_allclose(padded, expected, atol=1e-4)
    out = np.zeros((n + 17, m + 17), np.float32)
    simd.transpose(out, padded, m, n)
    np.testing.assert_array_equal(out, np.pad(padded[:m, :n].T, (0, 17)))


def test_exp_matches_numpy_and_keeps_nan():
    x = to_float32(np.linspace(-40, 40, 999))
    np.testing.assert_allclose([simd.exp(value) for value in x], np.exp(x), rtol=3e-6)
    assert np.isnan(simd.exp(np.float32("nan")))
