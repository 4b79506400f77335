import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env as gymnasium_check
from gymnasium.wrappers import TimeLimit, TransformObservation
from stable_baselines3.common.env_checker import check_env as sb3_check
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results

from sb3_dqn_lessons.wrappers import FiniteHorizon, TimeLimitAsTruncation, TruncationAsTermination

WRAPPERS = [
    TruncationAsTermination,
    partial(TimeLimitAsTruncation, max_episode_steps=5),
    partial(FiniteHorizon, max_episode_steps=5),
]
TERMINATION, TIMEOUT = "termination", "timeout"


class TerminatingEnv(gym.Env):
    """Terminates at a set step, and reports its timeout at step 5 in one of several wrong ways."""

    observation_space = spaces.Box(0.0, 1.0, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, terminal_step=99, style=None):
        self.terminal_step, self.style = terminal_step, style

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        is_terminal, is_last = self.steps == self.terminal_step, self.steps == 5
        has_key = is_last and self.style in ("key", "terminated and key")
        info = {"TimeLimit.truncated": not is_terminal} if has_key else {}
        terminated = is_terminal or (is_last and self.style in ("terminated", "terminated and key", "both"))
        return np.array([is_terminal], np.float32), 1.0, terminated, is_last and self.style == "both", info


def run_episode(env):
    """Run two episodes, and return when and how they end as SB3 reads the flags."""
    endings = set()
    for _ in range(2):
        env.reset()
        for step in range(1, 100):
            _, _, terminated, truncated, _ = env.step(0)
            if terminated or truncated:
                endings.add((step, TERMINATION if terminated else TIMEOUT))
                break
    (only,) = endings
    return only


@pytest.mark.parametrize("terminal_step", [4, 5, 6])
@pytest.mark.parametrize("wrapper", [TruncationAsTermination, FiniteHorizon])
def test_the_last_step_is_terminal(wrapper, terminal_step):
    assert run_episode(wrapper(TimeLimit(TerminatingEnv(terminal_step), 5))) == (min(terminal_step, 5), TERMINATION)


@pytest.mark.parametrize(
    ("terminal_step", "expected"), [(4, (4, TERMINATION)), (5, (5, TERMINATION)), (6, (5, TIMEOUT))]
)
@pytest.mark.parametrize(
    ("style", "arguments"),
    [
        ("key", {}),
        ("terminated and key", {}),
        ("terminated and key", {"max_episode_steps": 5}),
        ("terminated", {"max_episode_steps": 5, "is_terminal": lambda observation, info: observation[0] == 1}),
        ("both", {"max_episode_steps": 5, "is_terminal": lambda observation, info: observation[0] == 1}),
    ],
)
def test_repair_distinguishes_termination_from_timeout(style, arguments, terminal_step, expected):
    assert run_episode(TimeLimitAsTruncation(TerminatingEnv(terminal_step, style), **arguments)) == expected


@pytest.mark.parametrize(("terminal_step", "expected"), [(4, (4, TERMINATION)), (5, (5, TIMEOUT)), (6, (5, TIMEOUT))])
def test_without_evidence_the_last_step_is_a_timeout(terminal_step, expected):
    assert run_episode(TimeLimitAsTruncation(TimeLimit(TerminatingEnv(terminal_step, "terminated"), 5))) == expected


def test_a_truncation_before_the_deadline_still_bootstraps():
    assert run_episode(FiniteHorizon(TimeLimitAsTruncation(TerminatingEnv(style="key")), 8)) == (5, TIMEOUT)


def test_time_remaining_uses_the_shortest_limit():
    env = FiniteHorizon(TimeLimit(TimeLimit(TerminatingEnv(), 4), 50))
    for _ in range(2):
        assert [env.reset()[0][-1]] + [env.step(0)[0][-1] for _ in range(4)] == [1, 0.75, 0.5, 0.25, 0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1"])
def test_checkers_pickle_and_spec(wrapper, name):
    env = wrapper(gym.make(name, max_episode_steps=7))
    gymnasium_check(env, skip_render_check=True)
    sb3_check(env)
    for copy in pickle.loads(pickle.dumps(env)), gym.make(env.spec), gym.make(env.spec.from_json(env.spec.to_json())):
        assert (str(copy), copy.spec, copy.observation_space) == (str(env), env.spec, env.observation_space)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(-1, 1, (3,), np.float64), (4,)),
        (spaces.Box(0, 9, (), np.int64), (2,)),
        (spaces.Discrete(3, start=1), (4,)),
        (spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]), (6,)),
        (spaces.Box(0, 255, (36, 36, 3), np.uint8), {"observation", "time_remaining"}),
        (spaces.Dict(a=spaces.Discrete(2)), {"a", "time_remaining"}),
    ],
)
def test_time_remaining_is_added_to_any_observation(space, expected):
    env = FiniteHorizon(TransformObservation(TerminatingEnv(), lambda _: space.sample(), space), 5)
    observation, _ = env.reset()
    assert observation in env.observation_space
    assert (set(observation) if isinstance(observation, dict) else observation.shape) == expected


@pytest.mark.parametrize("inner_limit", [5, 9])
@pytest.mark.parametrize(("wrapper", "bootstraps"), [(TimeLimitAsTruncation, True), (FiniteHorizon, False)])
def test_a_monitor_inside_records_each_episode_once(wrapper, bootstraps, inner_limit, tmp_path):
    env = make_vec_env(
        lambda: TimeLimit(TerminatingEnv(), inner_limit),
        monitor_dir=str(tmp_path),
        monitor_kwargs={"allow_early_resets": False},
        wrapper_class=wrapper,
        wrapper_kwargs={"max_episode_steps": 5},
    )
    env.reset()
    infos = [env.step([0])[3][0] for _ in range(10)]
    env.close()
    assert [info["TimeLimit.truncated"] for info in infos[4::5]] == [bootstraps] * 2
    assert [(info["episode"]["r"], info["episode"]["l"]) for info in infos if "episode" in info] == [(5, 5)] * 2
    assert load_results(tmp_path).r.tolist() == env.env_method("get_episode_rewards")[0] == [5, 5]


def test_truncation_as_termination_applies_under_make_vec_env():
    env = make_vec_env(lambda: TimeLimit(TerminatingEnv(), 1), wrapper_class=TruncationAsTermination)
    env.reset()
    _, _, (done,), (info,) = env.step([0])
    assert done and not info["TimeLimit.truncated"] and info["episode"]["l"] == 1


def test_wrapper_record_has_the_fields_of_monitors():
    def record(env):
        env.reset()
        return [env.step(0)[4] for _ in range(5)][-1]["episode"] | {"t": 0}

    monitor = partial(Monitor, info_keywords=("TimeLimit.truncated",))
    actual = record(TimeLimitAsTruncation(monitor(TerminatingEnv(style="key"))))
    assert actual == record(monitor(TimeLimit(TerminatingEnv(style="key"), 5)))


@pytest.mark.parametrize("wrapper", [TimeLimitAsTruncation, FiniteHorizon])
@pytest.mark.parametrize(("limit", "message"), [(0, "at least 1"), (2.5, "2.5"), (True, "True"), (501, "after 500")])
def test_bad_limits_are_rejected(wrapper, limit, message):
    with pytest.raises(ValueError, match=message):
        wrapper(TimeLimit(gym.make("CartPole-v1"), 1000), limit)


def test_finite_horizon_requires_a_limit():
    with pytest.raises(ValueError, match="Pass max_episode_steps"):
        FiniteHorizon(TerminatingEnv())
