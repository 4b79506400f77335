"""The lessons' variants by name. Each is LessonDQN with other defaults."""

from functools import partialmethod
from typing import Any

from .dqn import LessonDQN


def _bind_defaults(**settings: Any) -> Any:
    return partialmethod(LessonDQN.__init__, **settings)


class NoReplayDQN(LessonDQN):
    """Learns from the newest transitions, in order."""

    __init__ = _bind_defaults(replay=False)


class NoTargetDQN(LessonDQN):
    """Takes its targets from the online network."""

    __init__ = _bind_defaults(target_network=False)


class NaiveDQN(LessonDQN):
    """Has neither replay nor a target network."""

    __init__ = _bind_defaults(replay=False, target_network=False)


class DoubleDQN(LessonDQN):
    """Selects the next action with the online network, and evaluates it with the target network."""

    __init__ = _bind_defaults(double=True)


class RainbowDQN(LessonDQN):
    """Has all of Rainbow's parts but its noisy layers: it explores by epsilon."""

    __init__ = _bind_defaults(double=True, dueling=True, prioritized=True, distributional=True, n_steps=3)
