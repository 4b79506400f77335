"use strict";

// Gymnasium's CartPole, in metres, kilograms and seconds. A state is [x, velocity, angle, angularVelocity].
const GRAVITY = 9.8, TOTAL_MASS = 1.1, POLE_MASS = 0.1, POLE_HALF_LENGTH = 0.5, FORCE = 10, STEP_SECONDS = 0.02;
const MAX_POSITION = 2.4, MAX_ANGLE = (12 * Math.PI) / 180;

function computeNextState([x, velocity, angle, angularVelocity], action) {
  const sin = Math.sin(angle), cos = Math.cos(angle), poleMoment = POLE_MASS * POLE_HALF_LENGTH;
  const forcePerMass = ((action ? FORCE : -FORCE) + poleMoment * angularVelocity ** 2 * sin) / TOTAL_MASS;
  const angularAcceleration =
    (GRAVITY * sin - cos * forcePerMass) / (POLE_HALF_LENGTH * (4 / 3 - (POLE_MASS * cos ** 2) / TOTAL_MASS));
  const acceleration = forcePerMass - (poleMoment * angularAcceleration * cos) / TOTAL_MASS;
  const derivatives = [velocity, acceleration, angularVelocity, angularAcceleration];
  return [x, velocity, angle, angularVelocity].map((value, i) => value + STEP_SECONDS * derivatives[i]);
}

const isTerminal = ([x, , angle]) => Math.abs(x) > MAX_POSITION || Math.abs(angle) > MAX_ANGLE;

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const dot = (a, b) => a.reduce((total, value, i) => total + value * b[i], 0);

function applyLayerNorm(x, { weight, bias, eps }) {
  const mean = sum(x) / x.length, centered = x.map((value) => value - mean);
  const std = Math.sqrt(dot(centered, centered) / x.length + eps);
  return centered.map((value, i) => (value / std) * weight[i] + bias[i]);
}

// Return the Q-values of an exported policy for pushing left and right.
function computeQValues(policy, state) {
  let x = state.map(Math.fround);
  for (const { centre: mean, spread: std, clip } of policy.scaling) {
    const limit = clip ?? Infinity;
    x = x.map((value, i) => clamp((value - mean[i]) / std[i], -limit, limit));
  }
  const activate = policy.activation === "tanh" ? Math.tanh : (value) => (value < 0 ? policy.negative_slope * value : value);
  policy.layers.forEach(({ weight, bias, layer_norm }, index) => {
    const inputs = index ? x.map(activate) : x;
    x = weight.map((row, unit) => dot(row, inputs) + bias[unit]);
    if (layer_norm) x = applyLayerNorm(x, layer_norm);
  });
  const n = policy.atoms ? policy.atoms.length : 1;
  return [0, 1].map((action) => {
    let outputs = x.slice(action * n, (action + 1) * n);
    if (policy.dueling) outputs = outputs.map((advantage, i) => x[2 * n + i] + advantage - (x[i] + x[n + i]) / 2);
    if (!policy.atoms) return outputs[0];
    const maxLogit = Math.max(...outputs), weights = outputs.map((logit) => Math.exp(logit - maxLogit));
    return dot(weights, policy.atoms) / sum(weights);
  });
}

// A tie selects the first action, as argmax does in NumPy and torch.
const selectGreedyAction = ([left, right]) => (right > left ? 1 : 0);
