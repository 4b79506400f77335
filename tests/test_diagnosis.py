import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from callback_toys import ConstantEnv, ScheduledCallback, make_frozen_model, make_small_model, read_scalars, set_output
from PIL import Image
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dqn_lessons import LessonDQN, make_model
from sb3_dqn_lessons.callbacks import DiagnosisCallback, Symptoms
from sb3_dqn_lessons.callbacks.diagnosis import diagnose
from sb3_dqn_lessons.callbacks.support import pole_map
from sb3_dqn_lessons.callbacks.support.samples import ReservoirSample


class RisingRewardEnv(ConstantEnv):
    """Pays 1 a step, and 3 from step 300 of training on."""

    total = 0

    def step(self, action):
        self.total += 1
        self.reward = 1.0 if self.total <= 300 else 3.0
        return super().step(action)


def make_constant_model(env, value, target, **settings):
    model = make_frozen_model(DQN, env, target_update_interval=10**6, gamma=0.9, **settings)
    set_output(model.q_net, value)
    set_output(model.q_net_target, target)
    return model


@pytest.mark.parametrize(
    "settings", [{}, {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}]
)
def test_reservoir_keeps_transitions_that_the_buffer_overwrote(settings, tmp_path):
    callback = DiagnosisCallback(50)
    make_constant_model(RisingRewardEnv(), 20.0, 18.0, buffer_size=80, tensorboard_log=str(tmp_path), **settings).learn(
        400, callback
    )
    # The errors are |1 + 0.9 * 18 - 20| before the rise, and |3 + 0.9 * 18 - 20| after it.
    assert callback.measurements[0] == pytest.approx((50, 20, 10, 15, 2.8, 2.8, 0))
    assert callback.measurements[-1] == pytest.approx((400, 20, 30, 45, 2.8, 0.8, 0), rel=1e-5)
    assert not callback.diagnosis.runs_away  # It is judged by all the rewards of the run.
    assert read_scalars(tmp_path)["diagnosis/forgetting"][-1] == pytest.approx((400, 3.5), rel=1e-5)


@pytest.mark.parametrize(("terminates", "error"), [(True, 199), (False, 19)])
def test_only_a_terminal_state_stops_the_bootstrap(terminates, error):
    callback = DiagnosisCallback()
    make_constant_model(ConstantEnv(length=1, terminates=terminates), 200.0, 200.0).learn(20, callback)
    assert callback.measurements[-1].old_error == pytest.approx(error)
    assert str(callback.diagnosis).startswith("The values ran away: they reached 200, and the rewards allow 10.")


@pytest.mark.parametrize(
    ("values", "runs_away", "peak_value"),
    [
        ([90, 170, 120], False, 170),  # An overshoot that comes back.
        ([90, 120, 170], True, 170),
        ([90, 900, 100], True, 900),
        ([90, -80, 50], False, 90),
        ([90, 120, -80], True, -80),
        ([90, -1372, 50], True, -1372),
    ],
)
def test_divergence_counts_in_both_directions(values, runs_away, peak_value):
    diagnosis = diagnose(Symptoms(0, value, 100, 150, 1, 1, 0) for value in values)
    assert (diagnosis.runs_away, diagnosis.peak_value) == (runs_away, peak_value)
    assert (f"fell to {peak_value:,}, and the rewards allow no less than 0" in str(diagnosis)) == (peak_value < 0)


def test_row_without_a_floor_uses_the_lowest_possible_floor():
    assert [diagnose([Symptoms(0, value, 100, 150, 1, 1)]).runs_away for value in (-100, -1372)] == [False, True]


@pytest.mark.parametrize("value", [-500.0, -np.inf, np.nan])
def test_negative_and_overflowed_values_count_as_divergent(value):
    callback = DiagnosisCallback()
    make_constant_model(ConstantEnv(), 0.0, 0.0).learn(
        20, [ScheduledCallback({20: lambda model: set_output(model.q_net, value)}), callback]
    )
    assert callback.diagnosis.runs_away


def test_measurements_are_in_the_environments_units():
    env, callback = (
        VecNormalize(DummyVecEnv([partial(ConstantEnv, reward=1000.0)]), training=False),
        DiagnosisCallback(),
    )
    env.ret_rms.var = 500.0**2
    make_constant_model(env, 10.0, 10.0).learn(20, callback)
    assert callback.measurements[-1] == pytest.approx((20, 5000, 10_000, 15_000, 500, 500, 0), rel=1e-5)


def test_discrete_spaces_that_do_not_start_at_zero():
    env = ConstantEnv(reward=0.0, bonus=1.0)
    env.action_space = gym.spaces.Discrete(3, start=-1)
    env = gym.wrappers.TransformObservation(env, lambda _: 8, gym.spaces.Discrete(2, start=7))
    model, callback = (
        make_frozen_model(LessonDQN, env, gamma=0.5, target_network=False, exploration_final_eps=1.0),
        DiagnosisCallback(),
    )
    set_output(model.q_net, [0.0, 1.0, 2.0])  # The true values, so there is no error.
    model.learn(60, callback)
    assert callback.measurements[-1] == pytest.approx((60, 2, 2, 3, 0, 0, -2))


def test_illegal_action_is_excluded_from_value_and_error():
    env = ConstantEnv(length=None)
    env.action_masks = lambda: np.array([True, True, False])
    model, callback = (
        make_frozen_model(LessonDQN, env, gamma=0.5, target_network=False, masked=True),
        DiagnosisCallback(),
    )
    set_output(model.q_net, [2.0, 2.0, 999.0])
    model.learn(30, callback)
    assert callback.measurements[-1][1:] == pytest.approx((2, 2, 3, 0, 0, 0))


def test_the_reservoir_is_a_uniform_sample_of_the_run():
    toy, reservoir = ConstantEnv(), ReservoirSample(400)
    buffer = ReplayBuffer(100, toy.observation_space, toy.action_space, n_envs=2)
    for step in range(2000):
        buffer.add(np.zeros((2, 1)), np.zeros((2, 1)), np.zeros(2), 2 * step + np.arange(2), np.zeros(2), [{}, {}])
        if step % 40 == 39:
            reservoir.add(buffer, 80)
    kept = reservoir.transitions.rewards
    assert len(set(kept)) == 400
    assert np.histogram(kept, 4, (0, 4000))[0] == pytest.approx([100] * 4, abs=25)


def make_dict_env():
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformObservation(env, lambda x: {"x": x}, gym.spaces.Dict(x=env.observation_space))


@pytest.mark.parametrize(
    ("algorithm", "env", "policy"),
    [
        (DQN, "CartPole-v1", "MlpPolicy"),
        (QRDQN, "FrozenLake-v1", "MlpPolicy"),
        (LessonDQN, "CartPole-v1", "MlpPolicy"),
        (LessonDQN, make_dict_env, "MultiInputPolicy"),
    ],
)
def test_callback_leaves_training_bit_identical(algorithm, env, policy, tmp_path):
    def train_weights(callback):
        model = make_small_model(algorithm, make_vec_env(env, 2), policy=policy, tensorboard_log=str(tmp_path))
        return model.learn(80, callback).policy.state_dict()

    callback = DiagnosisCallback(20)
    torch.testing.assert_close(train_weights(callback), train_weights(None), rtol=0, atol=0)
    assert [item.timestep for item in callback.measurements] == [20, 40, 60, 80]


def test_image_has_the_correct_orientation(tmp_path):
    model = make_frozen_model(DQN, "CartPole-v1", policy_kwargs={"net_arch": []}, tensorboard_log=str(tmp_path))
    set_output(model.q_net, 0.0)
    model.q_net.q_net[0].weight.data[:] = torch.tensor([[0, 0, 0, 1.0], [0, 0, 1.0, 1.0]])  # Right if it leans right.
    model.learn(200, DiagnosisCallback(20))
    images = EventAccumulator(str(tmp_path / "DQN_1"), {"images": 0}).Reload().Images("diagnosis/value_and_push")
    assert [image.step for image in images] == [20, 120, 200]
    image = Image.open(io.BytesIO(images[0].encoded_image_string))
    top, last = pole_map.TOP, pole_map.SIDE - 1
    assert [list(image.getpixel((pole_map.PUSH_LEFT + x, top))) for x in (0, last)] == pole_map.PUSH_COLORS.tolist()
    corners = [image.getpixel((pole_map.VALUE_LEFT + x, top + y)) for x, y in ((0, last), (last, 0))]
    assert np.array_equal(corners, pole_map.VALUE_COLORS[[0, -1]])


@pytest.mark.parametrize(
    ("variant", "symptoms"),
    [("full", (False, False)), ("no-target", (True, False)), ("no-replay", (False, True))],
)
def test_diagnosis_distinguishes_lesson1_variants(variant, symptoms):
    callback = DiagnosisCallback()
    make_model("lesson1", variant=variant, seed=7).learn(12_000, callback)
    assert (callback.diagnosis.runs_away, callback.diagnosis.forgets) == symptoms


def test_an_algorithm_without_a_q_network_is_rejected():
    with pytest.raises(TypeError, match="PPO"):
        make_small_model(PPO, ConstantEnv()).learn(16, DiagnosisCallback())


def test_custom_network_or_buffer_layout_is_unsupported():
    two_heads, custom_buffer = make_small_model(DQN, ConstantEnv()), make_small_model(DQN, ConstantEnv())
    assert DiagnosisCallback.supports_model(two_heads)
    two_heads.q_net.q_net.append(torch.nn.Linear(3, 6))
    del custom_buffer.replay_buffer.next_observations
    assert not DiagnosisCallback.supports_model(two_heads) and not DiagnosisCallback.supports_model(custom_buffer)
