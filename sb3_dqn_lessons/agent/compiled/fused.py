"""Acting, storing and updating, each as one compiled call on the arrays of an engine and a buffer.

These only compose the functions that the agent otherwise calls one by one, and give the same results.
"""

import math
from typing import Annotated, NamedTuple, Protocol

import numpy as np
from numba import types
from numba.experimental import structref

from .. import rules
from .adam import GRADIENT, PARAMETERS, TARGET, Adam, apply_step
from .batches import compute_td_targets, compute_value_loss
from .jit import Cube, Doubles, Indices, Masks, Matrix, Random, ReadOnlyMatrix, Table, Vector, compiled, get_numba_type
from .mlp import UNITS, Net, Workspace, backward, forward
from .transitions import ObservationArrays, ReturnSettings, TransitionArrays, compute_n_step_returns

CACHE_SIZE = 2**14


class UpdateSettings(NamedTuple):
    n_steps: int
    gamma: float
    adam: Adam
    target_network: bool
    double: bool
    huber: bool


class TargetCache(NamedTuple):
    """The target network's values of next states, which hold until its next update. Nearly half of the samples repeat.

    A transition is known by its number among all that were ever stored. Its values are in the row of that number's
    remainder, if ``numbers`` names it there.
    """

    numbers: Indices
    values: Matrix


@structref.register
class _BundleType(types.StructRef):
    pass


# Passing a kernel twenty arrays costs more than acting does, so they are passed once and then kept in a bundle.
structref.define_boxing(_BundleType, structref.StructRefProxy)


class _HasNetwork(Protocol):
    net: Net
    work: Workspace


_NETWORK_BUNDLE = _BundleType([("net", get_numba_type(Net)), ("work", get_numba_type(Workspace))])
NetworkBundle = Annotated[_HasNetwork, _NETWORK_BUNDLE]


class Arrays(NamedTuple):
    """The last four have an entry per transition of a batch. ``rng`` shares its state with the model's."""

    network: NetworkBundle
    stored: TransitionArrays
    observed: ObservationArrays
    cache: TargetCache
    rng: Random
    uniforms: Doubles
    indices: Indices
    weights: Vector
    errors: Vector


class _HasArrays(Protocol):
    arrays: Arrays


_BUNDLE = _BundleType([("arrays", get_numba_type(Arrays))])
Bundle = Annotated[_HasArrays, _BUNDLE]


@compiled
def make_network_bundle(net: Net, work: Workspace) -> NetworkBundle:
    bundle: _HasNetwork = structref.new(_NETWORK_BUNDLE)  # type: ignore[call-arg]
    bundle.net, bundle.work = net, work
    return bundle


@compiled
def make_bundle(arrays: Arrays) -> Bundle:
    bundle: _HasArrays = structref.new(_BUNDLE)  # type: ignore[call-arg]
    bundle.arrays = arrays
    return bundle


@compiled
def predict_outputs(network: NetworkBundle, outputs: Matrix, observations: ReadOnlyMatrix, row: int) -> None:
    """Fill ``outputs`` from the parameters in that ``row`` of the state, and keep no activations for a gradient."""
    work = network.work
    forward(outputs, observations, work.state[row], work.single if len(outputs) == 1 else work.passing, network.net)


@compiled
def _fill_uniforms(uniforms: Doubles, rng: Random) -> None:
    for i in range(len(uniforms)):
        uniforms[i] = rng.random()


@compiled
def select_actions(bundle: Bundle, actions: Indices, observations: ReadOnlyMatrix, epsilon: float) -> None:
    """Fill ``actions`` as the default ``choose_actions`` does. Numba is slow to return a new array to Python."""
    arrays = bundle.arrays
    network, uniforms = arrays.network, np.empty(len(observations))
    _fill_uniforms(uniforms, arrays.rng)
    q = np.zeros((len(uniforms), arrays.cache.values.shape[1]), np.float32)
    if uniforms.max() >= epsilon:  # or else no action is greedy
        predict_outputs(network, q, observations, PARAMETERS)
    selected = rules.select_epsilon_greedy(q, epsilon, uniforms)
    for i in range(len(actions)):
        actions[i] = selected[i]


@compiled
def store_step(
    bundle: Bundle, row: int, before: ReadOnlyMatrix, after: ReadOnlyMatrix, actions: Indices, rewards: Vector
) -> bool:
    """Store a step on which no episode ended. If it has another shape or is not finite, return False instead."""
    arrays = bundle.arrays
    stored, observed = arrays.stored, arrays.observed
    n, width = stored.n_envs, observed.observations.shape[1]
    is_valid = before.shape == after.shape == (n, width) and len(actions) == len(rewards) == n
    is_valid &= 0 <= row < len(stored.rewards) // n
    for i in range(n if is_valid else 0):
        is_valid &= math.isfinite(rewards[i])
        for column in range(width):
            is_valid &= math.isfinite(after[i, column])
    for i in range(n if is_valid else 0):
        slot = row * n + i
        stored.actions[slot], stored.rewards[slot] = actions[i], rewards[i]
        stored.dones[slot] = stored.timeouts[slot] = 0
        for column in range(width):
            observed.observations[slot, column] = before[i, column]
            observed.next_observations[slot, column] = after[i, column]
    return is_valid


@compiled
def _copy_rows(out: Matrix, rows: Matrix, slots: Indices) -> None:
    for i in range(len(slots)):
        for column in range(rows.shape[1]):
            out[i, column] = rows[slots[i], column]


@compiled
def _gather_rows(rows: Matrix, slots: Indices) -> Matrix:
    result = np.empty((len(slots), rows.shape[1]), np.float32)
    _copy_rows(result, rows, slots)
    return result


@compiled
def _compute_target_values(
    q: Matrix, slots: Indices, numbers: Indices, observations: Matrix, work: Workspace, net: Net, cache: TargetCache
) -> None:
    missing, count = np.empty(len(slots), np.int64), 0
    for i in range(len(slots)):
        row = numbers[i] % CACHE_SIZE
        missing[count] = i
        count += cache.numbers[row] != numbers[i]
        for action in range(q.shape[1]):
            q[i, action] = cache.values[row, action]
    found = np.empty((count, q.shape[1]), np.float32)
    forward(found, _gather_rows(observations, slots[missing[:count]]), work.state[TARGET], work.kept[:1], net)
    for k in range(count):
        i = missing[k]
        row = numbers[i] % CACHE_SIZE
        cache.numbers[row] = numbers[i]
        for action in range(q.shape[1]):
            q[i, action] = cache.values[row, action] = found[k, action]


@compiled
def _make_return_settings(stored: TransitionArrays, pos: int, full: bool, n_steps: int, gamma: float) -> ReturnSettings:
    oldest, n_stored = (pos * stored.n_envs, len(stored.rewards)) if full else (0, pos * stored.n_envs)
    return ReturnSettings(oldest, n_stored, n_steps, gamma, 1.0, math.inf)


@compiled
def sample_batch(
    bundle: Bundle,
    pos: int,
    full: bool,
    n_steps: int,
    gamma: float,
    rows: Cube,
    integers: Table,
    floats: Matrix,
    flags: Masks,
) -> None:
    """Sample uniformly. Fill ``rows`` with the observations and the next ones, and the rest as for n-step returns."""
    arrays, uniforms = bundle.arrays, np.empty(rows.shape[1])
    settings = _make_return_settings(arrays.stored, pos, full, n_steps, gamma)
    _fill_uniforms(uniforms, arrays.rng)
    indices = rules.sample_uniform_indices(settings.n_stored, uniforms)
    compute_n_step_returns(integers, floats, flags, indices, arrays.stored, settings)
    _copy_rows(rows[0], arrays.observed.observations, integers[0])
    _copy_rows(rows[1], arrays.observed.next_observations, integers[1])


@compiled
def fit_targets(
    network: NetworkBundle,
    observations: ReadOnlyMatrix,
    actions: Indices,
    targets: Vector,
    weights: Vector,
    errors: Vector,
    huber: bool,
    rate: float,
    adam: Adam,
) -> tuple[float, float]:
    """Take a gradient step and fill ``errors``. Return the loss, or NaN if no step was taken, and the mean estimate."""
    net, work = network.net, network.work
    online = work.state[PARAMETERS]
    q = np.empty((len(observations), net.layout[-1, UNITS] - net.dueling_atoms), np.float32)
    forward(q, observations, online, work.kept, net)
    loss, mean_q, gradient, absolute_errors = compute_value_loss(
        q, actions, targets, weights, huber, net.output_scale[0]
    )
    for i in range(len(absolute_errors)):
        errors[i] = absolute_errors[i]
    norm = backward(gradient, online, work.state[GRADIENT], work.kept, work.scratch, net)
    return loss if math.isfinite(loss) and apply_step(work.state, work.counts, norm, rate, adam) else math.nan, mean_q


@compiled
def run_update(
    bundle: Bundle, sample: bool, pos: int, full: bool, next_number: int, rate: float, settings: UpdateSettings
) -> tuple[float, float]:
    """Compute the default targets of a batch, and return the result of :func:`fit_targets`.

    :param sample: Sample a batch uniformly, in place of the bundle's ``indices``.
    :param next_number: The cache's number for the next transition to be stored.
    """
    network, stored, observed, cache, rng, uniforms, indices, weights, errors = bundle.arrays
    net, work = network.net, network.work
    n_steps, gamma, adam, target_network, double, huber = settings
    return_settings = _make_return_settings(stored, pos, full, n_steps, gamma)
    capacity, oldest, n_stored = len(stored.rewards), return_settings.oldest, return_settings.n_stored
    if sample:
        _fill_uniforms(uniforms, rng)
        indices = rules.sample_uniform_indices(n_stored, uniforms)
        weights.fill(1)
    integers, floats = np.empty((3, len(indices)), np.int64), np.empty((2, len(indices)), np.float32)
    compute_n_step_returns(integers, floats, np.empty((2, len(indices)), np.bool_), indices, stored, return_settings)
    first_slots, last_slots, actions, rewards, discounts = integers[0], integers[1], integers[2], floats[0], floats[1]
    tables = np.empty((2, len(indices), net.layout[-1, UNITS] - net.dueling_atoms), np.float32)
    next_q, selector_q_values = tables[0], tables[1 if double else 0]

    # Nothing can come between these passes, so they share one set of activations, which stays in the cache.
    if target_network:
        numbers = np.empty(len(last_slots), np.int64)
        for i in range(len(last_slots)):
            numbers[i] = next_number - n_stored + last_slots[i] - oldest + (capacity if last_slots[i] < oldest else 0)
        _compute_target_values(next_q, last_slots, numbers, observed.next_observations, work, net, cache)
    if double or not target_network:
        next_rows = _gather_rows(observed.next_observations, last_slots)
        forward(selector_q_values, next_rows, work.state[PARAMETERS], work.kept[:1], net)
    for i in range(len(last_slots)):
        for action in range(min(observed.next_masks.shape[1], next_q.shape[1])):
            if not observed.next_masks[last_slots[i], action]:
                next_q[i, action] = selector_q_values[i, action] = -np.inf
    targets = compute_td_targets(rewards, discounts, next_q, selector_q_values)
    rows = _gather_rows(observed.observations, first_slots)
    return fit_targets(network, rows, actions, targets, weights, errors, huber, rate, adam)
