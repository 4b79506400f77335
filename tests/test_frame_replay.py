"""FrameReplayBuffer against SB3's own buffers."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, ReshapeObservation
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from sb3_dqn_lessons import LessonDQN
from sb3_dqn_lessons.agent.frame_replay import FrameReplayBuffer, find_stack_size

ACTIONS = spaces.Discrete(3)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not th.cuda.is_available(), reason="requires CUDA"))]


def generate_steps(rng, shape, n_envs, stack_size, padding="zero", end_probability=0.15, fault_probability=0.0):
    """Yield the arguments of `add`. A fault is a reset with no `done`, or a stack that is not shifted."""
    channels = shape[0] // stack_size

    def sample_frames(count):
        return rng.integers(0, 3, (count * channels, *shape[1:]), np.uint8)  # few values, so that frames recur

    def reset():
        frame = sample_frames(1)
        return np.concatenate([frame * (padding == "reset")] * (stack_size - 1) + [frame])

    observations = np.stack([reset() for _ in range(n_envs)])
    while True:
        next_observations = np.stack([np.concatenate([stack[channels:], sample_frames(1)]) for stack in observations])
        for index in np.flatnonzero(rng.random(n_envs) < fault_probability):
            next_observations[index] = sample_frames(stack_size)
        dones = rng.random(n_envs) < end_probability
        infos = [{"TimeLimit.truncated": done and rng.random() < 0.5} for done in dones]
        yield observations, next_observations, rng.integers(0, 3, n_envs), rng.normal(size=n_envs), dones, infos
        observations[:] = next_observations  # in place, as an environment that reuses its array does
        for index in np.flatnonzero(dones | (rng.random(n_envs) < fault_probability)):
            observations[index] = reset()


def assert_equal_batches(actual_buffer, expected_buffer):
    batches = []
    for buffer in actual_buffer, expected_buffer:
        np.random.seed(0)
        batches.append(buffer.sample(64))
    for actual, expected in zip(*batches, strict=True):
        assert actual is expected is None or (actual.dtype == expected.dtype and th.equal(actual.cpu(), expected))


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    buffer_size=st.integers(1, 30),
    n_envs=st.integers(1, 3),
    stack_size=st.integers(1, 4),
    channels=st.sampled_from([1, 3]),
    n_steps=st.sampled_from([1, 3]),
    padding=st.sampled_from(["zero", "reset"]),
    fault_probability=st.sampled_from([0.0, 0.2, 1.0]),
)
def test_batches_equal_those_of_sb3(
    device, seed, buffer_size, n_envs, stack_size, channels, n_steps, padding, fault_probability
):
    space = spaces.Box(0, 255, (stack_size * channels, 1, 2), np.uint8)
    options = {"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {}
    expected = (NStepReplayBuffer if options else ReplayBuffer)(buffer_size, space, ACTIONS, "cpu", n_envs, **options)
    actual = FrameReplayBuffer(buffer_size, space, ACTIONS, device, n_envs, stack_size=stack_size, **options)
    rng = np.random.default_rng(seed)
    steps = generate_steps(rng, space.shape, n_envs, stack_size, padding, fault_probability=fault_probability)
    for step_index, step in zip(range(70), steps, strict=False):
        expected.add(*step)
        actual.add(*step)
        slots = np.arange(expected.size() * n_envs)
        arrays = expected.observations, expected.next_observations
        for stacks, array in zip(actual.get_observations(slots, slots), arrays, strict=True):
            assert np.array_equal(th.as_tensor(stacks).cpu(), array.reshape(-1, *space.shape)[slots])
        if step_index % 23 == 0:
            actual = pickle.loads(pickle.dumps(actual))
            assert_equal_batches(actual, expected)
    assert isinstance(actual.pool.frames, th.Tensor if device == "cuda" else np.ndarray)


@pytest.mark.parametrize("padding", ["zero", "reset"])
def test_atari_transition_takes_under_8_kb_after_wrap_around(padding):
    space = spaces.Box(0, 255, (4, 3, 3), np.uint8)
    buffer = FrameReplayBuffer(2000, space, ACTIONS, "cpu", 4)
    steps = generate_steps(np.random.default_rng(0), space.shape, 4, 4, padding, end_probability=1 / 35)
    for _, step in zip(range(1200), steps, strict=False):
        buffer.add(*step)
    arrays = [value for value in vars(buffer).values() if isinstance(value, np.ndarray)]
    total_bytes = len(buffer.pool.frames) * 84 * 84 + sum(array.nbytes for array in [*arrays, buffer.pool.last_use])
    assert total_bytes / 2000 < 8000


def test_pickle_holds_only_filled_frames():
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    buffer = FrameReplayBuffer(10_000, space, ACTIONS, "cpu")
    for _, step in zip(range(20), generate_steps(np.random.default_rng(0), space.shape, 1, 4), strict=False):
        buffer.add(*step)
    assert len(pickle.dumps(buffer)) < 0.02 * 10_000 * 84 * 84


@pytest.mark.skipif(not th.cuda.is_available(), reason="requires CUDA")
def test_cuda_add_and_gather_do_not_synchronise():
    space = spaces.Box(0, 255, (4, 8, 8), np.uint8)
    buffer = FrameReplayBuffer(1000, space, ACTIONS, "cuda", 2)
    steps = generate_steps(np.random.default_rng(0), space.shape, 2, 4)
    buffer.add(*next(steps))
    th.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(50):
            buffer.add(*next(steps))
        assert buffer.get_observations(np.arange(8), np.arange(8))[0].is_cuda
    finally:
        th.cuda.set_sync_debug_mode("default")


class NoiseEnv(gym.Env):
    action_space = ACTIONS

    def __init__(self, shape=(36, 36, 1)):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = self.np_random.integers(0, 256, self.observation_space.shape, np.uint8)
        return frame, float(action), self.np_random.random() < 0.1, self.np_random.random() < 0.1, {}


def test_stock_dqn_learns_the_same_weights(tmp_path):
    def train_model(buffer_class):
        env = VecFrameStack(DummyVecEnv([NoiseEnv] * 2), 4)
        options = {"buffer_size": 30, "learning_starts": 10, "batch_size": 4, "seed": 0, "device": "cpu"}
        options["policy_kwargs"] = {"features_extractor_kwargs": {"features_dim": 8}}
        model = DQN("CnnPolicy", env, replay_buffer_class=buffer_class, **options).learn(40)
        model.save_replay_buffer(tmp_path / "buffer.pkl")
        model.load_replay_buffer(tmp_path / "buffer.pkl")
        return model.learn(30).policy.state_dict()

    th.testing.assert_close(train_model(FrameReplayBuffer), train_model(ReplayBuffer), rtol=0, atol=0)


class MaskedNoiseEnv(NoiseEnv):
    def action_masks(self):
        return np.arange(3) != self.np_random.integers(3)


class HookedDQN(LessonDQN):
    def td_targets(self, batch):
        return super().td_targets(batch) + batch.next_observations[:, 0, 0, 0] / 255


@pytest.mark.parametrize(
    ("algorithm", "settings"), [(LessonDQN, {"prioritized": True, "masked": True}), (HookedDQN, {"double": True})]
)
def test_lesson_dqn_selects_it_and_learns_the_same_weights(algorithm, settings):
    def train_model(buffer_class):
        env = VecFrameStack(DummyVecEnv([lambda: MaskedNoiseEnv((5, 5, 1))] * 2), 4)
        options = {"buffer_size": 30, "learning_starts": 10, "batch_size": 4, "seed": 0, "device": "cpu", "n_steps": 3}
        return algorithm("MlpPolicy", env, replay_buffer_class=buffer_class, **options, **settings).learn(60).learn(40)

    actual, expected = train_model(None), train_model(NStepReplayBuffer)
    assert (type(actual.replay_buffer), type(expected.replay_buffer)) == (FrameReplayBuffer, NStepReplayBuffer)
    th.testing.assert_close(actual.policy.state_dict(), expected.policy.state_dict(), rtol=0, atol=1e-7)


def test_find_stack_size():
    def make_gymnasium_stack():
        return ReshapeObservation(FrameStackObservation(NoiseEnv((1, 8, 8)), 2), (2, 8, 8))

    assert find_stack_size(VecTransposeImage(VecFrameStack(DummyVecEnv([NoiseEnv]), 3))) == 3
    assert find_stack_size(DummyVecEnv([make_gymnasium_stack])) == 2
    assert find_stack_size(DummyVecEnv([lambda: NoiseEnv((4, 8, 8))])) is None
    assert find_stack_size(VecFrameStack(DummyVecEnv([lambda: gym.make("CartPole-v1")]), 4)) is None


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (spaces.Discrete(4), {}, "requires a Box"),
        (spaces.Box(0, 255, (3, 8, 8), np.uint8), {}, "stack_size=4 does not divide"),
        (spaces.Box(0, 255, (4, 8, 8), np.uint8), {"optimize_memory_usage": True}, "optimize_memory_usage=True"),
        (spaces.Box(0, 255, (4, 8, 8), np.uint8), {"n_steps": 3}, "gamma"),
    ],
)
def test_invalid_arguments_are_rejected(space, options, message):
    with pytest.raises(ValueError, match=message):
        FrameReplayBuffer(10, space, ACTIONS, **options)
