"""An MLP's forward and backward passes.

All parameters lie in one flat vector, in torch's order. A batch goes through in blocks of ``BLOCK`` transitions, and a
block's activations are kept with a row per unit and a column per transition, so that even a layer of two units fills
the vector registers.
"""

import math
from typing import NamedTuple

import numpy as np

from .jit import Cube, Indices, Matrix, ReadOnlyMatrix, Single, Table, Vector, compiled
from .simd import LANES, exp, matmul, transpose

BLOCK = 64
ZERO, ONE, TWO = np.float32(0), np.float32(1), np.float32(2)
UNITS, ROW, WEIGHTS, NORM_ROW = range(4)
UNIT, CLASSES = range(2)
MEAN, STD = range(2)


class Net(NamedTuple):
    """All of a network but its parameters.

    :param layout: A row for the inputs and one per layer: its ``UNITS``, its first ``ROW`` among the activations, the
        position of its ``WEIGHTS``, and the ``NORM_ROW`` from which its LayerNorm keeps what it needs, or 0 for none.
    :param columns: A row per number of an observation: its first input ``UNIT``, and its ``CLASSES`` if it is one-hot.
    :param dense: The inputs that are multiplied by their weights. The others are one-hot, and are looked up.
    :param scaling: The ``MEAN`` and ``STD`` of each input, which is then held within ``clip``.
    :param output_scale: The one number that multiplies the outputs.
    :param negative_slope: LeakyReLU's; 0 for ReLU.
    :param dueling_atoms: How many of the last layer's units are the state's value; 0 without dueling.
    """

    layout: Table
    columns: Table
    dense: Indices
    scaling: Matrix
    output_scale: Vector
    clip: Single
    tanh: bool
    negative_slope: Single
    norm_eps: Single
    dueling_atoms: int


class Workspace(NamedTuple):
    """An engine's arrays. Only a pass that will be differentiated writes to ``kept``.

    The others use ``passing``, or for one observation ``single``, whose blocks have one column.
    """

    state: Matrix
    counts: Vector
    kept: Cube
    passing: Cube
    single: Cube
    scratch: Cube


@compiled
def _get_layer(parameters: Vector, layout: Table, index: int) -> tuple[Matrix, Matrix]:
    """Return a layer's weights, and rows of its biases and of its LayerNorm's gains and offsets."""
    n_out, n_in, start = layout[index, UNITS], layout[index - 1, UNITS], layout[index, WEIGHTS]
    end, n_rows = start + n_out * n_in, 3 if layout[index, NORM_ROW] else 1
    return parameters[start:end].reshape(n_out, n_in), parameters[end : end + n_rows * n_out].reshape(n_rows, n_out)


@compiled
def _get_rows(block: Matrix, layout: Table, index: int) -> Matrix:
    return block[layout[index, ROW] : layout[index, ROW] + layout[index, UNITS]]


@compiled
def _find_nonzero_rows(x: Matrix, n: int) -> Indices:
    """Skip the ReLU units that were inactive on all ``n`` transitions, as a third of a trained layer often is."""
    units, count = np.empty(len(x), np.int64), 0
    for unit in range(len(x)):
        size = ZERO
        for i in range(n):
            size += abs(x[unit, i])
        units[count] = unit
        count += int(size != 0)
    return units[:count]


@compiled
def _multiply_vector(y: Vector, weight: Matrix, x: Vector) -> None:
    """For acting: one column would fill one lane of the registers, so go along the weights, four rows at a time."""
    last = len(y) - 1
    for first in range(0, len(y), 4):
        second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
        p, q, r, s = weight[first], weight[second], weight[third], weight[fourth]
        a = b = c = d = ZERO
        for k in range(len(x)):
            a, b, c, d = a + p[k] * x[k], b + q[k] * x[k], c + r[k] * x[k], d + s[k] * x[k]
        y[first], y[second], y[third], y[fourth] = a, b, c, d


@compiled
def _read_inputs(x: Matrix, observations: ReadOnlyMatrix, net: Net) -> None:
    """Write the scaled inputs to ``x``. One that is looked up keeps its class in the row of its first unit."""
    scaling, clip = net.scaling, net.clip
    for column in range(len(net.columns)):
        first, classes = net.columns[column, UNIT], net.columns[column, CLASSES]
        for i in range(len(observations) if classes else 0):
            if not 0 <= observations[i, column] < classes:
                raise ValueError("An observation lies outside the model's Discrete observation space.")
            x[first, i] = observations[i, column]
        for unit in range(first, first + (1 if not classes else classes if len(net.dense) == len(x) else 0)):
            for i in range(len(observations)):
                value = np.float32(int(observations[i, column]) == unit - first) if classes else observations[i, column]
                value = (value - scaling[MEAN, unit]) / scaling[STD, unit]
                x[unit, i] = -clip if value < -clip else clip if value > clip else value


@compiled
def _apply_one_hot_weights(y: Matrix, weight: Matrix, x: Matrix, n: int, columns: Table, backward: bool) -> None:
    """Add to ``y`` the weights of each one-hot input that is on. Going backward, add ``y`` to those instead."""
    for column in range(len(columns)):
        if not columns[column, CLASSES]:
            continue
        first, hot = columns[column, UNIT], np.empty(n, np.uint64)
        for i in range(n):
            hot[i] = first + int(x[first, i])
        for unit in range(len(y)):
            if backward:
                for i in range(n):
                    weight[unit, hot[i]] += y[unit, i]
            else:
                for i in range(n):
                    y[unit, i] += weight[unit, hot[i]]


@compiled
def _apply_layer_norm(y: Matrix, vectors: Matrix, kept: Matrix, n: int, eps: Single) -> None:
    """LayerNorm, up to its offsets. ``kept`` gets the standardised values, and below them 1 / standard deviation."""
    mean, scale = np.zeros(n, np.float32), np.zeros(n, np.float32)
    fraction = ONE / np.float32(len(y))
    for unit in range(len(y)):
        bias = vectors[0, unit]
        for i in range(n):
            y[unit, i] += bias
            mean[i] += fraction * y[unit, i]
    for unit in range(len(y)):
        for i in range(n):
            scale[i] += (y[unit, i] - mean[i]) * (y[unit, i] - mean[i])
    for i in range(n):
        kept[len(y), i] = scale[i] = ONE / np.sqrt(fraction * scale[i] + eps)
    for unit in range(len(y)):
        gain = vectors[1, unit]
        for i in range(n):
            kept[unit, i] = standardised = (y[unit, i] - mean[i]) * scale[i]
            y[unit, i] = gain * standardised


@compiled
def _apply_layer_norm_backward(dy: Matrix, vectors: Matrix, gradients: Matrix, kept: Matrix, n: int) -> None:
    mean, along = np.zeros(n, np.float32), np.zeros(n, np.float32)
    fraction = ONE / np.float32(len(dy))
    for unit in range(len(dy)):
        gain, gain_gradient, offset_gradient = fraction * vectors[1, unit], ZERO, ZERO
        for i in range(n):
            gain_gradient += dy[unit, i] * kept[unit, i]
            offset_gradient += dy[unit, i]
            mean[i] += gain * dy[unit, i]
            along[i] += gain * dy[unit, i] * kept[unit, i]
        gradients[1, unit] += gain_gradient
        gradients[2, unit] += offset_gradient
    scale = kept[len(dy)]
    for unit in range(len(dy)):
        gain = vectors[1, unit]
        for i in range(n):
            dy[unit, i] = (gain * dy[unit, i] - mean[i] - kept[unit, i] * along[i]) * scale[i]


@compiled
def _apply_activation(y: Matrix, offsets: Vector, n: int, tanh: bool, negative_slope: Single) -> None:
    """Add the offsets to the first ``n`` columns, and apply the activation. NaN passes through."""
    if tanh:
        for unit in range(len(y)):
            offset = offsets[unit]
            for i in range(n):
                y[unit, i] = ONE - TWO / (exp(TWO * (y[unit, i] + offset)) + ONE)
    elif y.shape[1] == 1:
        flat = y.reshape(len(y))
        for unit in range(len(y)):
            z = flat[unit] + offsets[unit]
            flat[unit] = z * (negative_slope if z < 0 else ONE)
    else:
        for unit in range(len(y)):
            offset = offsets[unit]
            for i in range(n):
                z = y[unit, i] + offset
                y[unit, i] = z * (negative_slope if z < 0 else ONE)


@compiled
def _apply_activation_backward(dy: Vector, activated: Vector, tanh: bool, negative_slope: Single) -> None:
    if tanh:
        for i in range(len(dy)):
            dy[i] *= ONE - activated[i] * activated[i]
    elif negative_slope:
        for i in range(len(dy)):
            dy[i] *= ONE if activated[i] > 0 else negative_slope
    else:  # an inactive unit's gradient was never computed, and may hold anything
        for i in range(len(dy)):
            value = dy[i]
            # Adding that 0 keeps the compiler from a masked store, which is five times as slow on AMD's CPUs.
            dy[i] = (value if activated[i] > 0 else ZERO) + negative_slope


@compiled
def _apply_dueling(advantages: Matrix, value: Matrix, n: int) -> None:
    """Add ``value`` less their mean over actions to ``advantages``, and leave their former sum in ``value``."""
    atoms = len(value)
    n_actions = len(advantages) // atoms
    for atom in range(atoms):
        total = np.zeros(n, np.float32)
        for action in range(n_actions):
            for i in range(n):
                total[i] += advantages[action * atoms + atom, i]
        for action in range(n_actions):
            for i in range(n):
                advantages[action * atoms + atom, i] += value[atom, i] - total[i] / np.float32(n_actions)
        for i in range(n):
            value[atom, i] = total[i]


@compiled
def forward(outputs: Matrix, observations: ReadOnlyMatrix, parameters: Vector, activations: Cube, net: Net) -> None:
    """Fill ``outputs``, a row per observation, and keep as many blocks of activations as there is room for."""
    layout, last = net.layout, len(net.layout) - 1
    if observations.shape[1] != len(net.columns):
        raise ValueError("The observations do not have the shape of the model's observation space.")
    size = activations.shape[2]
    for start in range(0, len(observations), size):
        n, block = min(size, len(observations) - start), activations[start // size % len(activations)]
        x, terms = _get_rows(block, layout, 0), net.dense
        _read_inputs(x, observations[start : start + n], net)
        for index in range(1, last + 1):
            weight, vectors = _get_layer(parameters, layout, index)
            y = _get_rows(block, layout, index)
            looked_up = index == 1 and len(net.dense) < len(x)
            if block.shape[1] == 1 and not looked_up:
                _multiply_vector(y.reshape(len(y)), weight, x.reshape(len(x)))
            else:
                terms = terms if index == 1 else _find_nonzero_rows(x, n)
                whole = n + -n % LANES  # Whole vectors are quicker, and nothing reads the columns past n.
                matmul(y[:, :whole], weight, x[:, :whole], np.arange(len(y)), terms, False)
            if looked_up:
                _apply_one_hot_weights(y, weight, x, n, net.columns, False)
            if layout[index, NORM_ROW]:
                _apply_layer_norm(y, vectors, block[layout[index, NORM_ROW] :], n, net.norm_eps)
            _apply_activation(y, vectors[-1], n, net.tanh and index < last, net.negative_slope if index < last else ONE)
            x = y
        if net.dueling_atoms:
            _apply_dueling(x[: -net.dueling_atoms], x[-net.dueling_atoms :], n)
        transpose(outputs[start:], x, outputs.shape[1], n)
    flat, scale = outputs.reshape(outputs.size), net.output_scale[0]
    for i in range(len(flat) if scale != 1 else 0):
        flat[i] *= scale


@compiled
def _add_weight_gradient(
    gradient: Matrix, dy: Matrix, x: Matrix, units: Indices, inputs: Indices, n: int, flipped: Matrix
) -> None:
    if len(inputs) < len(x) or min(len(units), len(inputs)) <= 4:  # too few to be worth a transpose
        for unit in units:
            for k in inputs:
                total = ZERO
                for i in range(n):
                    total += dy[unit, i] * x[k, i]
                gradient[unit, k] += total
        return
    for first in range(0, len(x), BLOCK):  # a square of inputs at a time stays in the fastest cache
        width = min(BLOCK, len(x) - first)
        transpose(flipped, x[first:], width, n)
        matmul(gradient[:, first : first + width], dy, flipped, units, np.arange(n), True)


@compiled
def backward(
    output_gradient: Matrix, parameters: Vector, gradient: Vector, activations: Cube, scratch: Cube, net: Net
) -> float:
    """Fill ``gradient`` from the gradient of the loss at the outputs that gave ``activations``, and return its norm."""
    layout, last = net.layout, len(net.layout) - 1
    gradient.fill(0)
    for start in range(0, len(output_gradient), BLOCK):
        n, block = min(BLOCK, len(output_gradient) - start), activations[start // BLOCK]
        dy = scratch[last % 2, : layout[last, UNITS]]
        transpose(dy, output_gradient[start:], n, output_gradient.shape[1])
        scale = net.output_scale[0]
        for output in range(len(dy)):
            for i in range(n):
                dy[output, i] = dy[output, i] * scale if output < output_gradient.shape[1] else ZERO
        if net.dueling_atoms:  # each advantage gets its gradient less the mean, and the value gets the sum
            _apply_dueling(dy[: -net.dueling_atoms], dy[-net.dueling_atoms :], n)
        active = _find_nonzero_rows(dy, n)  # the units whose gradient may be other than 0
        for index in range(last, 0, -1):
            x = _get_rows(block, layout, index - 1)
            weight, vectors = _get_layer(parameters, layout, index)
            weight_gradient, vector_gradients = _get_layer(gradient, layout, index)
            if layout[index, NORM_ROW]:
                _apply_layer_norm_backward(dy, vectors, vector_gradients, block[layout[index, NORM_ROW] :], n)
                active = np.arange(len(dy))
            for unit in active:
                total = ZERO
                for i in range(n):
                    total += dy[unit, i]
                vector_gradients[0, unit] += total
            inputs = net.dense if index == 1 else np.arange(len(x))
            _add_weight_gradient(weight_gradient, dy, x, active, inputs, n, scratch[2])
            if len(inputs) < len(x):
                _apply_one_hot_weights(dy, weight_gradient, x, n, net.columns, True)
            if index > 1:
                dx, tanh, negative_slope = scratch[(index - 1) % 2, : len(x)], net.tanh, net.negative_slope
                active_inputs = np.arange(len(x)) if tanh or negative_slope else _find_nonzero_rows(x, n)
                matmul(dx[:, :n], weight.T, dy, active_inputs, active, False)
                _apply_activation_backward(dx.reshape(dx.size), x.reshape(x.size), tanh, negative_slope)
                dy, active = dx, active_inputs
    squares = ZERO
    for i in range(len(gradient)):
        squares += gradient[i] * gradient[i]
    return math.sqrt(squares)
