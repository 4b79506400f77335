import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv
from gymnasium.wrappers import MaxAndSkipObservation, TimeAwareObservation, TimeLimit, TransformObservation
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from sb3_dqn_lessons.wrappers import FiniteHorizon, TimeLimitAsTruncation, TruncationAsTermination, audit_time_limit

STOCK = [
    name
    for name, spec in gym.registry.items()
    if str(spec.entry_point).startswith(("gymnasium.envs.classic_control", "gymnasium.envs.toy_text"))
]


class TimedCartPole(CartPoleEnv):
    """A cart-pole with a limit of its own, which it reports through the given flags."""

    def __init__(self, flags, limit=20):
        super().__init__()
        self.flags, self.limit = flags, limit

    def reset(self, **arguments):
        self.steps = 0
        return super().reset(**arguments)

    def step(self, action):
        observation, reward, terminated, _, _ = super().step(action)
        self.steps += 1
        flags = self.flags if self.steps == self.limit and not terminated else ""
        info = {"TimeLimit.truncated": True} if "key" in flags else {}
        return observation, reward, terminated or "terminated" in flags, "truncated" in flags, info


def choose_balancing_action(observation):
    return int(observation[2] + observation[3] > 0)


@pytest.mark.parametrize("name", STOCK)
def test_no_false_alarm_on_gymnasiums_environments(name):
    audit = audit_time_limit(name, 10)
    assert audit.ok, audit


@pytest.mark.parametrize("seed", range(0, 1000, 100))
def test_random_terminations_are_not_reported_as_a_limit(seed):
    for env in "Blackjack-v1", "FrozenLake-v1", gym.make("CartPole-v1", max_episode_steps=25):
        assert audit_time_limit(env, seed=seed).ok


@pytest.mark.parametrize(
    ("env", "fix"),
    [
        (TimedCartPole("terminated"), "TimeLimitAsTruncation(env, 20)"),
        (TimedCartPole("terminated truncated"), "TimeLimitAsTruncation(env, 20)"),
        (TimeLimit(TimedCartPole("terminated"), 20), "TimeLimitAsTruncation(env, 20)"),
        (TimedCartPole("key"), "TimeLimitAsTruncation(env)"),
        (TimedCartPole("terminated key"), "TimeLimitAsTruncation(env)"),
        (TruncationAsTermination(TimeLimit(CartPoleEnv(), 20)), "Remove TruncationAsTermination"),
    ],
)
def test_misreported_timeout_is_detected_and_repaired(env, fix):
    (problem,) = audit_time_limit(env).problems
    assert fix in problem
    for wrapper in TimeLimitAsTruncation, FiniteHorizon:
        audit = audit_time_limit(wrapper(env, 20))
        assert audit.ok and audit.conclusive


@pytest.mark.parametrize(("inner", "steps"), [(gym.make("CartPole-v1"), 500), (TimedCartPole("truncated"), 20)])
def test_ineffective_outer_limit_is_detected(inner, steps):
    (problem,) = audit_time_limit(TimeLimit(inner, 1000)).problems
    assert "1000 steps has no effect" in problem and f"after {steps}" in problem


@pytest.mark.parametrize(
    "env",
    [
        TimedCartPole("truncated"),
        TimeLimit(gym.make("CartPole-v1"), 20),
        MaxAndSkipObservation(TimeLimit(PendulumEnv(), 20), 4),
        make_vec_env("CartPole-v1", env_kwargs={"max_episode_steps": 20}),
    ],
)
def test_correct_limits_pass(env):
    assert str(audit_time_limit(env)).endswith("reported correctly.")


@pytest.mark.parametrize("env", [PendulumEnv, gym.make("CartPole-v1").unwrapped])
def test_missing_limit_is_detected(env):
    (problem,) = audit_time_limit(env, max_steps=300).problems
    assert "no time limit" in problem and "TimeLimit(" in problem


def test_audit_is_inconclusive_until_a_policy_reaches_the_limit():
    env = TimeLimit(TimedCartPole("terminated", 150), 150)
    audit = audit_time_limit(env, 10)
    assert audit.ok and not audit.conclusive
    assert "Could not tell: no episode reached the limit of 150" in str(audit)
    assert not audit_time_limit(env, 10, policy=choose_balancing_action).ok


def test_repeated_trajectory_is_not_reported_as_a_limit():
    # A random policy falls into a hole long before the policy reaches the goal, always at step 20.
    env = gym.make("FrozenLake-v1", desc=["H" * 21, "S" + "F" * 19 + "G", "H" * 21], is_slippery=False)
    audit = audit_time_limit(env, policy=lambda observation: 2)
    assert audit.ok and audit.summary.endswith("to 20 steps.")


def test_policy_accepts_an_sb3_model():
    env = gym.make("FrozenLake-v1", max_episode_steps=3)
    assert "Ran 10 episodes" in str(audit_time_limit(env, 5, policy=DQN("MlpPolicy", env, buffer_size=1)))


def test_bad_input_is_rejected():
    with pytest.raises(ValueError, match="n_episodes"):
        audit_time_limit("CartPole-v1", 0)
    with pytest.raises(TypeError, match="its id or its factory"):
        audit_time_limit(gym.make_vec("CartPole-v1"))


def make_deadline_env(observe):
    """A true deadline at step 20, with ``observe(observation, step)`` as the observation."""
    inner = TimedCartPole("terminated")
    return TransformObservation(inner, lambda observation: observe(observation, inner.steps), None)


def encode_position_and_time():
    env = make_deadline_env(lambda observation, t: 2 * t + int(observation[2] > 0))
    env.observation_space = gym.spaces.Discrete(42)
    return env


@pytest.mark.parametrize(
    "env",
    [
        make_deadline_env(lambda observation, t: np.append(observation, 1 - t / 20)),
        make_deadline_env(lambda observation, t: {"state": observation, "day": t}),
        make_deadline_env(lambda observation, t: np.append(np.eye(21)[t], observation)),
        make_deadline_env(
            lambda observation, t: np.stack([np.full((40, 40), observation[0]), np.full((40, 40), t)], axis=-1)
        ),
        encode_position_and_time(),
        TruncationAsTermination(TimeAwareObservation(gym.make("CartPole-v1", max_episode_steps=20))),
    ],
)
def test_observable_deadline_passes(env):
    audit = audit_time_limit(env)
    assert audit.ok and audit.conclusive, audit


@pytest.mark.parametrize("extra", [lambda t: 1.0, lambda t: t % 7, lambda t: min(t, 10), np.sin])
def test_feature_that_does_not_determine_the_step_is_not_a_clock(extra):
    assert not audit_time_limit(make_deadline_env(lambda observation, t: np.append(observation, extra(t)))).ok
