"""Train a DQN subclass on tiny tasks whose values are known, and report which part of the algorithm is broken."""

import textwrap
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import LinearSchedule

from ..callbacks.support.isolation import fork_rng, set_inference_mode
from ..probes import Script, Scripted

WARM_UP_STEPS, UPDATE_COUNT = 100, 400
FINAL_EPSILON = 0.05  # Not 0, since an agent may divide by it, as by a temperature.
TOLERANCE = 0.2  # The mistakes that a probe looks for move a value by 0.5 or more.
# These determine only how fast the values converge, so the check sets them itself and ignores the caller's.
TRAINING_SETTINGS: dict[str, Any] = {
    "learning_rate": LinearSchedule(0.02, 0.0, 1.0),
    "learning_starts": WARM_UP_STEPS,
    "batch_size": 32,
    "buffer_size": WARM_UP_STEPS + UPDATE_COUNT,
    "train_freq": 1,
    "gradient_steps": 1,
    "target_update_interval": 10,
    "tau": 1.0,
    "exploration_initial_eps": 1.0,
    "exploration_final_eps": 1.0,
}
_IGNORED_SETTINGS = "gamma", "exploration_steps", "exploration_episodes"


class Probe(NamedTuple):
    """A task that tests one ``idea``, provided that the ideas that it ``needs`` are correct.

    :param values: For each state, the value that each action should have; NaN where an agent may differ.
    """

    idea: str
    needs: Sequence[str]
    task: str
    hint: str
    gamma: float
    rewards: Sequence[Sequence[float]]
    scripts: Sequence[Script]
    values: Sequence[Sequence[float]]


ANY = np.nan  # Some correct agents, such as Munchausen DQN, lower the values of the actions that are not best.
PROBES = [
    Probe(
        "the reward",
        [],
        "One step pays -1.5, and gamma is 0.",
        "The target must start from the reward itself: not clipped, negated, discounted or left out.",
        0.0,
        [[-1.5]],
        [Script([0, 0], terminates=True)],
        [[-1.5]],
    ),
    Probe(
        "mixing up rows of a batch",
        ["the reward"],
        "Three states pay -1, 2 and 0.5, and gamma is 0.",
        "Each target must use its own transition's reward, and the replay sample must reach every stored transition. "
        "Look for a mean over the batch, a changed order, or a column added to a row.",
        0.0,
        [[-1], [2], [0.5]],
        [Script([state, state], terminates=True) for state in range(3)],
        [[-1], [2], [0.5]],
    ),
    Probe(
        "the action taken",
        ["mixing up rows of a batch"],
        "In each of two states, one action pays 1 and the other -1, and gamma is 0.",
        "The loss must compare the target with the value of the action that was taken, and with no other.",
        0.0,
        [[1, -1], [-1, 1]],
        [Script([state, state], terminates=True) for state in range(2)],
        [[1, ANY], [ANY, 1]],
    ),
    Probe(
        "terminal states",
        ["the reward"],
        "One step pays 1 and terminates the episode.",
        "Nothing follows a terminal state, so the target there is the reward alone. batch.discounts is 0 for those.",
        0.5,
        [[1]],
        [Script([0, 0], terminates=True)],
        [[1]],
    ),
    Probe(
        "the discount",
        ["the reward"],
        "One state pays 1 for ever, and gamma is 0.5.",
        "The target must add the next state's value, multiplied once by the model's gamma, as in batch.discounts.",
        0.5,
        [[1]],
        [Script([0] * (WARM_UP_STEPS + UPDATE_COUNT + 2), terminates=False)],
        [[2]],
    ),
    Probe(
        "time limits",
        ["the discount"],
        "One state pays 1 for ever, but a time limit truncates the episode after each step, and gamma is 0.5.",
        "A time limit is not the end of the task. Stop bootstrapping where it terminated, not where it was truncated.",
        0.5,
        [[1]],
        [Script([0, 0], terminates=False)],
        [[2]],
    ),
    Probe(
        "mixing up rows of a batch",
        ["mixing up rows of a batch", "terminal states", "time limits"],
        "One state pays 1 for ever, one pays -1 for ever, and one pays 0.5 and terminates. Gamma is 0.5.",
        "Each target must use its own transition's next value and discount. Take the maximum within each row of "
        "Q-values (axis=1), and not over the batch.",
        0.5,
        [[1], [-1], [0.5]],
        [Script([state, state], terminates=state == 2) for state in range(3)],
        [[2], [-2], [0.5]],
    ),
    Probe(
        "the next state",
        ["mixing up rows of a batch", "terminal states", "the discount"],
        "A state pays 1 and leads to another, which pays -1 and terminates. Gamma is 0.5.",
        "The target must ask for the values of batch.next_observations, not of the state that the action was taken in.",
        0.5,
        [[1], [-1]],
        [Script([0, 1, 1], terminates=True)],
        [[0.5], [-1]],
    ),
    Probe(
        "the maximum over actions",
        ["the action taken", "time limits", "the next state"],
        "A state pays 0 and leads to another, whose three actions pay -1, 3 and 0 and terminate. Gamma is 0.5.",
        "The target must use the value of the next state's best action: not a mean, a sum, a fixed action, the action "
        "just taken, or the best action's index.",
        0.5,
        [[0, 0, 0], [-1, 3, 0]],
        # The second state has separate episodes, or an n-step return would include a random action.
        [Script([0, 1], terminates=False), Script([1, 1], terminates=True)],
        [[1.5, 1.5, 1.5], [ANY, 3, ANY]],
    ),
]


class Problem(str):
    """Sentences that name the broken ``idea``, give the evidence and a hint."""

    idea: str


@dataclass(frozen=True)
class AgentCheck:
    """What :func:`check_agent` found; ``str()`` describes it.

    :param unchecked: The ideas that were not tested, because they depend on a broken one.
    """

    name: str
    problems: list[Problem]
    unchecked: list[str]

    @property
    def ok(self) -> bool:
        """Whether every value is correct."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            return f"{self.name} learned the right values on all {len(PROBES)} tasks."
        later = [f"Fix that first. Not judged yet: {', '.join(self.unchecked)}."] if self.unchecked else []
        return "\n\n".join(textwrap.fill(text, 100) for text in [*self.problems, *later])


def check_agent(cls: type[DQN], **settings: Any) -> AgentCheck:
    """Train ``cls`` on each of the ``PROBES``, and compare the values that it learns with the true ones.

    :param cls: SB3's ``DQN``, ``LessonDQN``, or any subclass of them.
    :param settings: For its constructor. The check sets ``TRAINING_SETTINGS``, gamma and the exploration schedule.
    """
    if not (isinstance(cls, type) and issubclass(cls, DQN)):
        raise ValueError(f"cls must be a subclass of DQN, such as LessonDQN, got {cls!r}.")
    arguments: dict[str, Any] = {"policy": "MlpPolicy", "seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [32]}}
    arguments |= {name: value for name, value in settings.items() if name not in _IGNORED_SETTINGS} | TRAINING_SETTINGS
    problems: list[Problem] = []
    passed: set[str] = set()
    for probe in PROBES:
        can_run = passed.issuperset(probe.needs)
        passed.discard(probe.idea)
        if not can_run:
            continue
        with fork_rng(0):  # An invalid setting raises here. Only an error in training is a Problem.
            model = cls(env=Scripted(probe.rewards, probe.scripts), gamma=probe.gamma, **arguments)
            problem = _run_probe(model, probe)
        if problem:
            problems.append(problem)
        else:
            passed.add(probe.idea)
    checked = passed | {problem.idea for problem in problems}
    unchecked = dict.fromkeys(probe.idea for probe in PROBES if probe.idea not in checked)
    return AgentCheck(cls.__name__, problems, list(unchecked))


def _run_probe(model: DQN, probe: Probe) -> Problem | None:
    model.set_logger(Logger(None, []))
    try:
        model.learn(WARM_UP_STEPS + UPDATE_COUNT)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in reversed(frames) if frame.name in vars(type(model))), frames[-1])
        evidence = f"Training stopped in {frame.name}, line {frame.lineno}, with {type(error).__name__}: {error}"
        if isinstance(error, FloatingPointError):
            return _make_problem(probe.idea, f"{probe.task} {evidence} {probe.hint}")
        return _make_problem("mixing up rows of a batch" if "shape" in str(error) else "an error", evidence)

    states = np.eye(len(probe.rewards), dtype=np.float32)
    with set_inference_mode(model.policy):
        learned = model.policy.q_net(th.tensor(states, device=model.device)).cpu().numpy()
    expected = np.array(probe.values, float)
    errors = np.where(np.isnan(expected), 0, np.nan_to_num(np.abs(learned - expected), nan=np.inf))
    if errors.max() > TOLERANCE:
        worst = np.unravel_index(errors.argmax(), errors.shape)
        evidence = f"A value that should be {expected[worst]:g} came out as {learned[worst]:.2f}."
        return _make_problem(probe.idea, f"{probe.task} {evidence} {probe.hint}")
    return _check_action_selection(model, states, expected) if probe.idea == "the action taken" else None


def _check_action_selection(model: DQN, states: np.ndarray, expected: np.ndarray) -> Problem | None:
    """However an agent explores, at a typical final epsilon it should not prefer the worse of two actions."""
    model.exploration_rate, sample_count = FINAL_EPSILON, 100
    masks = (
        {"action_masks": np.ones((sample_count, expected.shape[1]), bool)} if getattr(model, "masked", False) else {}
    )
    fractions = [
        np.mean(model.predict(np.tile(state, (sample_count, 1)), **masks)[0] == np.nanargmax(values))  # type: ignore[arg-type]
        for state, values in zip(states, expected, strict=True)
    ]
    if min(fractions) >= 0.25:
        return None
    return _make_problem(
        "choosing actions",
        f"The values are right, but at epsilon={FINAL_EPSILON} the agent took the better of two actions "
        f"{min(fractions):.0%} of the time. choose_actions must favour the highest value within each row of q.",
    )


def _make_problem(idea: str, text: str) -> Problem:
    problem = Problem(f"Broken: {idea}. {text}")
    problem.idea = idea
    return problem
