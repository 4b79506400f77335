"""The solutions of the notebooks' exercises. Try each one yourself first: a check's hint is often enough."""

import numpy as np

# Notebook 1.


def epsilon_greedy(q: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    n_rows, n_actions = q.shape
    explore = rng.random(n_rows) < epsilon
    return np.where(explore, rng.integers(n_actions, size=n_rows), q.argmax(axis=1))


def td_targets(rewards: np.ndarray, next_q: np.ndarray, terminated: np.ndarray, gamma: float) -> np.ndarray:
    return rewards + gamma * np.where(terminated, 0, next_q.max(axis=1))


def replay_indices(n_stored: int, size: int, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(n_stored, size=size)


def pretend_study(
    variant_scores: np.ndarray, baseline_scores: np.ndarray, n_seeds: int, rng: np.random.Generator
) -> float:
    return rng.choice(variant_scores, n_seeds).mean() - rng.choice(baseline_scores, n_seeds).mean()


# Notebook 2.


def double_targets(
    rewards: np.ndarray, online_q: np.ndarray, target_q: np.ndarray, terminated: np.ndarray, gamma: float
) -> np.ndarray:
    actions = online_q.argmax(axis=1)
    return rewards + gamma * np.where(terminated, 0, target_q[np.arange(len(actions)), actions])


def mistaken_flags(terminated: bool, truncated: bool) -> tuple[bool, bool]:
    return terminated or truncated, False


def hidden_limit(lengths: np.ndarray, terminated: np.ndarray) -> int | None:
    longest = lengths.max()
    return int(longest) if np.sum((lengths == longest) & terminated) >= 5 else None


def repaired_flags(terminated: bool, truncated: bool, steps: int, limit: int) -> tuple[bool, bool]:
    return (False, True) if steps >= limit else (terminated, truncated)


# Notebook 3.


def layer_norm(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)


def softmax_actions(q: np.ndarray, temperature: float, rng: np.random.Generator) -> np.ndarray:
    # Subtracting each row's maximum changes no probability, and keeps exp from overflowing.
    weights = np.exp((q - q.max(axis=1, keepdims=True)) / temperature)
    cumulative = weights.cumsum(axis=1)
    return (cumulative < rng.random((len(q), 1)) * cumulative[:, -1:]).sum(axis=1)


# Notebook 4.


def append_frame(stack: np.ndarray, frame: np.ndarray) -> np.ndarray:
    return np.concatenate([stack[1:], frame[None]])


def rebuild_stack(frames: np.ndarray, index: int, stack_size: int) -> np.ndarray:
    return frames[np.maximum(np.arange(index - stack_size + 1, index + 1), 0)]
