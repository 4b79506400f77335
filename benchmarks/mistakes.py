"""Inject typical mistakes, and count the seeds on which check_agent names the right cause. It takes some minutes.

python benchmarks/mistakes.py [SEEDS]
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import DQN

from sb3_dqn_lessons import Batch, DoubleDQN, LessonDQN, NaiveDQN, RainbowDQN, check_agent

ROWS = "mixing up rows of a batch"


def make_agent_class(target: Callable[[Batch, np.ndarray, LessonDQN], np.ndarray]) -> type[LessonDQN]:
    """Return an agent whose targets are ``target(batch, the next state's Q-values, model)``."""

    class CustomTarget(LessonDQN):
        def td_targets(self, batch: Batch) -> np.ndarray:
            return target(batch, self.q_values(batch.next_observations, target=True), self)

    return CustomTarget


class WorstAction(LessonDQN):
    def choose_actions(self, q: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return super().choose_actions(-q, rng)


class OneTransition(LessonDQN):
    def replay_indices(self, n_stored: int, size: int, rng: np.random.Generator) -> np.ndarray:
        return rng.random(size).astype(int) * n_stored


class TrainsTheBestAction(DQN):
    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        assert self.replay_buffer is not None
        self._update_learning_rate(self.policy.optimizer)
        data = self.replay_buffer.sample(batch_size)
        with th.no_grad():
            targets = data.rewards + (1 - data.dones) * self.gamma * self.q_net_target(data.next_observations).amax(
                1, True
            )
        self.policy.optimizer.zero_grad()
        (self.q_net(data.observations).amax(1, True) - targets).square().mean().backward()
        self.policy.optimizer.step()


TARGETS: dict[str, tuple[str, Callable[[Batch, np.ndarray, LessonDQN], np.ndarray]]] = {
    "no reward": ("the reward", lambda b, q, m: b.discounts * q.max(1)),
    "clipped reward": ("the reward", lambda b, q, m: b.rewards.clip(-1, 1) + b.discounts * q.max(1)),
    "discounted reward": ("the reward", lambda b, q, m: b.discounts * (b.rewards + q.max(1))),
    "no discount": ("the discount", lambda b, q, m: b.rewards + ~b.terminated * q.max(1)),
    "discounted twice": ("the discount", lambda b, q, m: b.rewards + m.gamma * b.discounts * q.max(1)),
    "gamma written as 0.99": ("the discount", lambda b, q, m: b.rewards + 0.99 * ~b.terminated * q.max(1)),
    "next value subtracted": ("the discount", lambda b, q, m: b.rewards - b.discounts * q.max(1)),
    "bootstraps past the end": ("terminal states", lambda b, q, m: b.rewards + m.gamma * q.max(1)),
    "end flag inverted": ("terminal states", lambda b, q, m: b.rewards + m.gamma * b.terminated * q.max(1)),
    "timeout as the end": ("time limits", lambda b, q, m: b.rewards + b.discounts * ~b.truncated * q.max(1)),
    "mean over actions": ("the maximum over actions", lambda b, q, m: b.rewards + b.discounts * q.mean(1)),
    "minimum over actions": ("the maximum over actions", lambda b, q, m: b.rewards + b.discounts * q.min(1)),
    "the same action again": (
        "the maximum over actions",
        lambda b, q, m: b.rewards + b.discounts * q[np.arange(len(q)), b.actions],
    ),
    "the state, not the next": (
        "the next state",
        lambda b, q, m: b.rewards + b.discounts * m.q_values(b.observations, True).max(1),
    ),
    "maximum over the batch": (ROWS, lambda b, q, m: b.rewards + b.discounts * q.max()),
    "mean reward of the batch": (ROWS, lambda b, q, m: b.rewards.mean() + b.discounts * q.max(1)),
    "column plus row": (ROWS, lambda b, q, m: b.rewards[:, None] + b.discounts * q.max(1)),
}
MISTAKES: dict[str, tuple[str, type[DQN]]] = {
    name: (idea, make_agent_class(f)) for name, (idea, f) in TARGETS.items()
} | {
    "prefers the worst action": ("choosing actions", WorstAction),
    "replays one transition": (ROWS, OneTransition),
    "trains the best action": ("the action taken", TrainsTheBestAction),
}
CORRECT_AGENTS: dict[str, tuple[type[DQN], dict[str, Any]]] = {
    "LessonDQN": (LessonDQN, {}),
    "double DQN": (DoubleDQN, {}),
    "neither trick": (NaiveDQN, {"loss": "mse"}),
    "Rainbow": (RainbowDQN, {}),
    "every scaling, masks": (LessonDQN, dict.fromkeys(["layer_norm", "scale_inputs", "scale_rewards", "masked"], True)),
    "a target by cases": (
        make_agent_class(lambda b, q, m: np.where(b.terminated, b.rewards, b.rewards + m.gamma * q.max(1))),
        {},
    ),
    "stock DQN": (DQN, {}),
}

if __name__ == "__main__":
    th.set_num_threads(1)
    seeds = range(int(sys.argv[1]) if len(sys.argv) > 1 else 20)
    for name, (idea, cls) in MISTAKES.items():
        detected_count = sum([p.idea for p in check_agent(cls, seed=seed).problems][:1] == [idea] for seed in seeds)
        print(f"{name}: attributed to {idea} for {detected_count} of {len(seeds)} seeds", flush=True)
    for name, (cls, settings) in CORRECT_AGENTS.items():
        start = time.process_time()
        rejected_count = sum(not check_agent(cls, seed=seed, **settings).ok for seed in seeds)
        seconds = (time.process_time() - start) / len(seeds)
        print(
            f"{name}: rejected for {rejected_count} of {len(seeds)} seeds, at {seconds:.1f} CPU seconds each",
            flush=True,
        )
