"""Four ideas from the literature, each as one overridden method of LessonDQN, compared with lesson 1's agent.

python examples/own_idea.py --seeds 10
"""

import argparse
from typing import Any

import numpy as np
import torch as th

from sb3_dqn_lessons import Batch, LessonDQN, run_study
from sb3_dqn_lessons.pages.terminal import show_study


class Munchausen(LessonDQN):
    """Adds the log-probability of the action taken to its reward, and bootstraps from a soft maximum."""

    def __init__(self, *args: Any, temperature: float = 0.03, bonus: float = 0.9, **kwargs: Any) -> None:
        self.temperature, self.bonus = temperature, bonus
        super().__init__(*args, **kwargs)

    def td_targets(self, batch: Batch) -> np.ndarray:
        q = self.q_values(batch.observations, target=True) / self.temperature
        next_q = self.q_values(batch.next_observations, target=True) / self.temperature
        log_probability = q[np.arange(len(q)), batch.actions] - np.logaddexp.reduce(q, axis=1)
        rewards = batch.rewards + self.bonus * np.clip(self.temperature * log_probability, -1, 0)
        return rewards + batch.discounts * self.temperature * np.logaddexp.reduce(next_q, axis=1)


class Boltzmann(LessonDQN):
    """Selects each action with a probability proportional to exp(Q / temperature)."""

    def __init__(self, *args: Any, temperature: float = 0.1, **kwargs: Any) -> None:
        self.temperature = temperature
        super().__init__(*args, **kwargs)

    def choose_actions(self, q: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # The largest of the values plus Gumbel noise has exactly that distribution.
        return (q / self.temperature + rng.gumbel(size=q.shape)).argmax(axis=1)


class NewestToo(LessonDQN):
    """Replays as usual, but always includes the newest transition, so that each is used at once."""

    def replay_indices(self, n_stored: int, size: int, rng: np.random.Generator) -> np.ndarray:
        indices = super().replay_indices(n_stored, size, rng)
        indices[-1] = n_stored - 1
        return indices


class Conservative(LessonDQN):
    """Conservative Q-learning: also lowers the Q-values of the actions that were not taken."""

    def __init__(self, *args: Any, penalty: float = 0.1, **kwargs: Any) -> None:
        self.penalty = penalty
        super().__init__(*args, **kwargs)

    def compute_loss(self, q_values: th.Tensor, targets: th.Tensor, batch: Batch) -> th.Tensor:
        selected = q_values.gather(1, batch.actions[:, None])[:, 0]
        return super().compute_loss(q_values, targets, batch) + self.penalty * (q_values.logsumexp(1) - selected)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--out", default="runs/own-idea")
    args = parser.parse_args()
    ideas = {"munchausen": Munchausen, "boltzmann": Boltzmann, "newest-too": NewestToo, "conservative": Conservative}
    variants: dict[str, Any] = {"full": {}} | {name: {"algorithm": idea} for name, idea in ideas.items()}
    show_study(run_study("lesson1", variants, args.seeds, args.out))
