"""Lesson 1 as a plain NumPy loop with its own physics: the fastest simple way to write it, and so the peer to beat."""

import math

import numpy as np


def learn(total_steps: int, seed: int = 0) -> list[int]:
    """Train for ``total_steps``, and return the length of each episode."""
    rng, f = np.random.default_rng(seed), np.float32
    shapes = [(4, 64), (64,), (64, 64), (64,), (64, 2), (2,)]
    offsets = np.cumsum([math.prod(shape) for shape in shapes])
    online, target, gradient, first, second = np.zeros((5, offsets[-1]), f)
    online_layers, target_layers, gradient_layers = (
        [part.reshape(shape) for part, shape in zip(np.split(flat, offsets[:-1]), shapes, strict=True)]
        for flat in (online, target, gradient)
    )
    for weight in online_layers[::2]:
        weight[:] = rng.normal(0, math.sqrt(2 / len(weight)), weight.shape)
    target[:] = online

    def forward(layers: list[np.ndarray], x: np.ndarray) -> list[np.ndarray]:
        h1 = np.maximum(x @ layers[0] + layers[1], 0)
        h2 = np.maximum(h1 @ layers[2] + layers[3], 0)
        return [x, h1, h2, h2 @ layers[4] + layers[5]]

    buffer, rows = np.zeros((10_000, 10), f), np.arange(64)  # state, next state, action, discount
    state, lengths = rng.uniform(-0.05, 0.05, 4).tolist(), [0]
    for step in range(1, total_steps + 1):
        explore = rng.random() < max(0.05, 1 - (len(lengths) - 1) / 100)
        action = int(rng.integers(2) if explore else forward(online_layers, np.array(state, f))[-1].argmax())
        x, velocity, angle, angular_velocity = state
        sin, cos = math.sin(angle), math.cos(angle)
        force_term = (20 * action - 10 + 0.05 * angular_velocity * angular_velocity * sin) / 1.1
        angular_acceleration = (9.8 * sin - cos * force_term) / (0.5 * (4 / 3 - 0.1 * cos * cos / 1.1))
        acceleration = force_term - 0.05 * angular_acceleration * cos / 1.1
        next_state = [
            x + 0.02 * velocity,
            velocity + 0.02 * acceleration,
            angle + 0.02 * angular_velocity,
            angular_velocity + 0.02 * angular_acceleration,
        ]
        terminated = abs(next_state[0]) > 2.4 or abs(next_state[2]) > math.radians(12)
        buffer[(step - 1) % len(buffer)] = [*state, *next_state, action, 0 if terminated else 0.99]
        state, lengths[-1] = next_state, lengths[-1] + 1
        if terminated or lengths[-1] == 200:
            state = rng.uniform(-0.05, 0.05, 4).tolist()
            lengths.append(0)

        if step > 500:
            batch = buffer[rng.integers(min(step, len(buffer)), size=64)]
            actions, activations = batch[:, 8].astype(int), forward(online_layers, batch[:, :4])
            targets = 1 + batch[:, 9] * forward(target_layers, batch[:, 4:8])[-1].max(axis=1)
            output_gradient = np.zeros((64, 2), f)
            output_gradient[rows, actions] = (activations[-1][rows, actions] - targets) / 32
            for layer in 2, 1, 0:
                np.matmul(activations[layer].T, output_gradient, out=gradient_layers[2 * layer])
                output_gradient.sum(axis=0, out=gradient_layers[2 * layer + 1])
                if layer:
                    output_gradient = output_gradient @ online_layers[2 * layer].T * (activations[layer] > 0)
            first += 0.1 * (gradient - first)
            second += 0.001 * (gradient * gradient - second)
            online -= 1e-3 / (1 - 0.9 ** (step - 500)) * first / (np.sqrt(second / (1 - 0.999 ** (step - 500))) + 1e-8)
        if step % 200 == 0:
            target[:] = online
    return lengths[:-1]
