"""The pixels recipe, and the preprocessing that it shares with the atari recipe."""

from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch as th
from gymnasium import spaces

from sb3_dqn_lessons import make_model, train
from sb3_dqn_lessons.agent.frame_replay import FrameReplayBuffer
from sb3_dqn_lessons.agent.pixel_network import INPUT_RMS, PixelEncoder
from sb3_dqn_lessons.atari import AtariVecEnv
from sb3_dqn_lessons.callbacks import evaluate
from sb3_dqn_lessons.experiments.environments import Environments
from sb3_dqn_lessons.experiments.recipes import get_recipe
from sb3_dqn_lessons.experiments.runs.eval_env import make_eval_env

BREAKOUT = "BreakoutNoFrameskip-v4"


class Catch(gym.Env):
    """A ball falls diagonally, so one frame does not show where it lands. A catch pays 1: 20% of the time by chance."""

    observation_space, action_space = spaces.Box(0, 255, (5, 5, 3), np.uint8), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.paddle = 0, 2
        self.column, self.direction = self.np_random.integers(5), self.np_random.choice([-1, 1])
        return self.render_frame(), {}

    def step(self, action):
        self.row, self.column = self.row + 1, (self.column + self.direction) % 5
        self.paddle = min(max(self.paddle + action - 1, 0), 4)
        return self.render_frame(), float(self.row == 4 and self.paddle == self.column), self.row == 4, False, {}

    def render_frame(self):
        frame = np.full((5, 5, 3), 90, np.uint8)
        frame[self.row, self.column, 0] = frame[4, self.paddle, 1] = 120
        return frame


class StaticImage(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, image):
        self.image, self.observation_space = (
            image,
            spaces.Box(0, 1 if image.dtype == bool else 255, image.shape, image.dtype),
        )

    def reset(self, *, seed=None, options=None):
        return self.image, {}

    def step(self, action):
        return self.image, 0.0, True, False, {}


def test_recipe_learns_catch_and_resumes(tmp_path):
    settings = {"learning_starts": 300, "exploration_steps": 2_000, "target_update_interval": 160, "net_arch": [64]}
    settings |= {"final_learning_rate": None}
    train("pixels", env=Catch, out=tmp_path, total_timesteps=4_800, **settings)
    model = train("pixels", env=Catch, out=tmp_path, total_timesteps=4_816, resume=True, **settings).model
    assert isinstance(model.replay_buffer, FrameReplayBuffer)
    assert evaluate(model, make_eval_env(tmp_path, env=Catch), 50).mean() >= 0.95


@pytest.mark.parametrize(
    ("shape", "dtype", "channel_axis", "expected_shape"),
    [
        ((168, 252, 3), np.uint8, 2, (3, 84, 84)),
        ((3, 168, 50), np.uint8, 0, (3, 84, 50)),
        ((1, 40, 41), np.float64, 0, (1, 40, 41)),
        ((2, 168), np.uint8, None, (1, 2, 84)),
        ((10, 10, 4), bool, 2, (4, 10, 10)),
        ((7, 7, 20), bool, 2, (20, 7, 7)),
        ((20, 7, 7), np.int64, 0, (20, 7, 7)),
    ],
)
def test_any_image_is_resized_and_stacked(shape, dtype, channel_axis, expected_shape):
    image = np.random.default_rng(0).integers(0, 2 if dtype is bool else 256, shape).astype(dtype)
    model = make_model(
        "pixels", env=partial(StaticImage, image), n_envs=1, learning_starts=1, batch_size=2, buffer_size=9
    )
    (stack,) = model.env.reset()
    channels, height, width = expected_shape
    planes = image[None] if channel_axis is None else np.moveaxis(image, channel_axis, 0)
    expected = planes.reshape(channels, height, -1, width, planes.shape[2] // width).mean(axis=(2, 4))
    assert stack.shape == (4, *expected_shape) and (stack == stack[3]).all()
    np.testing.assert_allclose(stack[3], expected, atol=0.501)
    assert np.isfinite(model.learn(3).q_values(stack)).all()


@pytest.mark.parametrize("shape", [(4, 84, 84), (1, 43, 50), (2, 3, 16, 2), (1, 1, 1)])
def test_encoder_reads_every_pixel(shape):
    encoder = PixelEncoder(spaces.Box(0, 255, shape, np.uint8)).eval()
    for parameter in encoder.parameters():
        parameter.data.abs_()
    images = th.ones(1, *shape, requires_grad=True)
    features = encoder(images)
    features.sum().backward()
    assert features.shape == (1, encoder.features_dim) and images.grad.min() > 0


def test_encoder_normalises_by_its_first_training_batch_only():
    encoder, loaded = (PixelEncoder(spaces.Box(0, 255, (2, 2, 5), np.uint8)) for _ in range(2))
    signs = th.tensor([-1.0, -1.0, 0.0, 1.0, 1.0]).view(5, 1, 1, 1)
    images = th.arange(100.0, 120.0).view(2, 2, 5) + 10 * signs  # a background, with a contrast of 10
    images[0] = 0  # padding
    encoder(images)
    encoder(2 * images)
    loaded.load_state_dict(encoder.state_dict())
    loaded(3 * images)
    expected = encoder.convolutions[0](INPUT_RMS * signs[1:].expand(4, 2, 2, 5)).relu().permute(0, 2, 3, 1).flatten(1)
    th.testing.assert_close(loaded(images[1:]), expected)


def test_minatar_id_needs_no_registration():
    pytest.importorskip("minatar")
    assert make_eval_env("pixels", env="MinAtar/Breakout-v1").observation_space.shape == (4, 4, 10, 10)


@pytest.mark.parametrize(("algorithm", "settings"), [("DQN", {}), ("PPO", {"n_steps": 4, "batch_size": 8})])
def test_stock_algorithms_get_the_encoder_and_the_buffer(algorithm, settings):
    model = make_model("pixels", env=Catch, n_envs=2, algorithm=algorithm, **settings).learn(8)
    assert any(isinstance(module, PixelEncoder) for module in model.policy.modules())
    assert algorithm == "PPO" or (model.replay_buffer.n_steps, model.replay_buffer.stack_size) == (3, 4)


def test_wrong_recipe_names_the_right_one():
    with pytest.warns(UserWarning, match="pixels recipe"):
        make_model("steady", env=partial(StaticImage, np.zeros((32, 32, 1), np.float32)), buffer_size=10)
    with pytest.raises(ValueError, match="steady recipe"):
        make_model("pixels", env="CartPole-v1")


def test_atari_buffer_is_a_million_where_memory_allows(monkeypatch):
    for gigabytes, expected_size in (16, 1_000_000), (8, 530_000):
        monkeypatch.setattr(psutil, "virtual_memory", partial(SimpleNamespace, total=gigabytes * 10**9))
        assert get_recipe("atari").agent["buffer_size"] == expected_size
    assert get_recipe("atari", buffer_size=900_000).agent["buffer_size"] == 900_000


def test_evaluation_gets_whole_games_and_value_bias_the_training_rewards():
    pytest.importorskip("ale_py")
    for env in BREAKOUT, AtariVecEnv(BREAKOUT):
        environments = Environments(get_recipe("pixels", env=env))
        scoring, value_bias = environments.make_eval_env(), environments.make_training_copy()
        assert not scoring.clip_reward and not scoring.terminal_on_life_loss and scoring.random_start_steps
        assert value_bias.clip_reward and value_bias.terminal_on_life_loss


def test_game_on_sb3_wrappers_also_gets_fire_and_random_starts():
    pytest.importorskip("ale_py")
    env = make_eval_env("atari", env=BREAKOUT, env_kwargs={"difficulty": 1}, max_episode_steps=4_000)
    env.reset(seed=0)
    frames, terminated, truncated = [], False, False
    while not (terminated or truncated):
        stack, _, terminated, truncated, _ = env.step(0)
        frames.append(stack[3])
    assert terminated and stack.shape == (4, 84, 84)
    assert len({frame[76].tobytes() for frame in frames[:7]}) > 2  # the paddle's row
