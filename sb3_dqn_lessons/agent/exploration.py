"""Exploration that reaches further than single, uniformly random actions: ``count_based`` and ``persistent``."""

import math
from collections import deque
from dataclasses import dataclass, field

import numpy as np

# An action is repeated n times with probability proportional to n ** -1.5, so most repeats are short.
REPEAT_LENGTHS = np.arange(1, 101)
REPEAT_PROBABILITIES = REPEAT_LENGTHS**-1.5 / np.sum(REPEAT_LENGTHS**-1.5)
REPEAT_EPISODE_FRACTION = 0.5  # Repeats must follow each other closely to get anywhere, so they take whole episodes.
STALL_EPISODE_COUNT = 10  # Repeating starts after this many consecutive uninformative episodes.


def select_count_based_actions(
    counts: dict[int, np.ndarray], states: list[int], q: np.ndarray, epsilon: float, rng: np.random.Generator
) -> np.ndarray:
    """Return epsilon-greedy actions, of which an exploratory one is the legal action least taken in its state.

    Uniform exploration mostly repeats actions whose outcome is known, and can miss one for the whole run.

    :param counts: How often each action has been selected in each state. Updated in place.
    :param q: A row of values for each of ``states``, with minus infinity for an illegal action.
    """
    actions = q.argmax(axis=1)
    for row, state in enumerate(states):
        state_counts = counts.setdefault(state, np.zeros(q.shape[1], np.int64))
        if rng.random() < epsilon:
            tie_breakers = rng.random(len(state_counts))
            actions[row] = np.where(q[row] == -np.inf, np.inf, state_counts + tie_breakers).argmin()
        state_counts[actions[row]] += 1
    return actions


@dataclass
class EpisodeState:
    """One environment's episode so far, and the action that it is repeating."""

    length: int = 0
    total_reward: float = 0.0
    saw_new_reward: bool = False
    repeats_actions: bool = False
    action: int = 0
    steps_left: int = 0


@dataclass
class ActionRepeatExplorer:
    """Repeats random actions while all recent episodes are uninformative. The fields are stored keys.

    Single random actions mostly cancel out, so a car that must swing far to reach its only reward never gets there.

    An episode is uninformative if each action gave the same reward as the last time, whatever the state, and its
    length did not improve its return: with a negative return it was as long as any episode so far, or with a positive
    return all episodes have had the same length.

    :param found_nothing: Whether each recent episode was uninformative.
    :param stuck: All of them were.
    """

    usual_rewards: dict[int, float] = field(default_factory=dict)
    found_nothing: deque[bool] = field(default_factory=lambda: deque(maxlen=STALL_EPISODE_COUNT))
    shortest: float = math.inf
    longest: float = 0
    stuck: bool = False

    def record_step(self, episode: EpisodeState, action: int, reward: float, done: bool) -> None:
        """Record one transition of one environment."""
        episode.length += 1
        episode.total_reward += reward
        episode.saw_new_reward |= reward != self.usual_rewards.get(action, reward)
        self.usual_rewards[action] = reward
        if not done:
            return
        self.shortest, self.longest = min(self.shortest, episode.length), max(self.longest, episode.length)
        if episode.total_reward < 0:
            length_helped = episode.length < self.longest
        else:
            length_helped = episode.total_reward > 0 and self.shortest < self.longest
        self.found_nothing.append(not episode.saw_new_reward and not length_helped)
        self.stuck = sum(self.found_nothing) >= STALL_EPISODE_COUNT
        vars(episode).update(vars(EpisodeState()))

    def select_action(self, episode: EpisodeState, default: int, legal: np.ndarray, rng: np.random.Generator) -> int:
        """Return the repeated action if this episode repeats actions, and otherwise ``default``."""
        if episode.length == 0:
            episode.repeats_actions = rng.random() < REPEAT_EPISODE_FRACTION
        if not episode.repeats_actions:
            return default
        if not (episode.steps_left and legal[episode.action]):
            episode.action = int(rng.choice(np.flatnonzero(legal)))
            episode.steps_left = int(rng.choice(REPEAT_LENGTHS, p=REPEAT_PROBABILITIES))
        episode.steps_left -= 1
        return episode.action
