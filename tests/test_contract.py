"""What SB3 and torch promise their users still holds for LessonDQN."""

import io
import pickle
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from toys import ENGINES, Counter, EachStep, Noise, get_weights, make_small_model

from sb3_dqn_lessons import LessonDQN, RainbowDQN

STATES = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32)


def save_and_load(model, env=None, **changes):
    model.save(file := io.BytesIO())
    return LessonDQN.load(file, env, **changes)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "settings", [{}, {"distributional": True}, {"replay_buffer_class": type("Own", (ReplayBuffer,), {})}]
)
@pytest.mark.parametrize("action", [-1, 2, 10**9])
def test_an_action_out_of_range_in_the_buffer_is_rejected(action, settings, engine):
    model = make_small_model(engine=engine, **settings).learn(25)
    model.replay_buffer.actions[:] = action
    with pytest.raises(ValueError, match="action that is not in"):
        model.train(1, 8)


@pytest.mark.parametrize(
    "corrupt_buffer",
    [
        lambda buffer: buffer.actions.fill(2),
        lambda buffer: setattr(buffer, "pos", 10**6),
        lambda buffer: setattr(buffer, "rewards", buffer.rewards[:3]),
        lambda buffer: setattr(buffer, "action_space", spaces.Discrete(6)),
    ],
)
def test_incompatible_buffer_is_rejected_and_the_current_buffer_is_kept(corrupt_buffer):
    model, other = make_small_model(prioritized=True).learn(25), make_small_model().learn(25).replay_buffer
    current_buffer = model.replay_buffer
    corrupt_buffer(other)
    with pytest.raises(ValueError, match="buffer"):
        model.load_replay_buffer(io.BytesIO(pickle.dumps(other)))
    assert model.learn(5, reset_num_timesteps=False).replay_buffer is current_buffer


def test_out_of_range_indices_never_reach_a_kernel():
    model = make_small_model(Noise(spaces.MultiDiscrete([2, 3]))).learn(25)
    with pytest.raises(ValueError, match="outside"):
        model.q_values([0, 3])
    model.replay_buffer.pos = 10**6
    with pytest.raises(ValueError, match="outside"):
        model.train(1, 8)
    model = make_small_model(engine="compiled")
    model.q_net.q_net[2] = th.nn.Linear(500, 64)
    with pytest.raises(ValueError, match="do not fit"):
        model.predict(STATES)


class DropoutExtractor(FlattenExtractor):
    def forward(self, observations):
        return th.nn.functional.dropout(observations, training=self.training)


@pytest.mark.parametrize(
    "settings", [{}, {"distributional": True}, {"policy_kwargs": {"features_extractor_class": DropoutExtractor}}]
)
def test_predictions_in_another_thread_do_not_change_training(settings):
    alone, stop = get_weights(make_small_model(**settings).learn(120).q_net), threading.Event()
    model = make_small_model(**settings)

    def predict_until_stopped():
        while not stop.wait(1e-4):
            model.predict(STATES), model.q_values(STATES[0], target=True)

    thread = threading.Thread(target=predict_until_stopped)
    thread.start()
    try:
        model.learn(120)
    finally:
        stop.set()
        thread.join()
    np.testing.assert_array_equal(get_weights(model.q_net), alone)


class InvertedPolicy(DQNPolicy):
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        return 1 - super().predict(observation, state, episode_start, deterministic)[0], "remembered"


def test_overridden_policy_predict_is_used_in_training_and_in_predict():
    settings = {"exploration_fraction": 0, "exploration_final_eps": 0, "learning_starts": 0, "gradient_steps": 0}
    model = make_small_model(policy=InvertedPolicy, **settings).learn(20)
    buffer = model.replay_buffer
    assert (buffer.actions[:20].ravel() == model.q_values(buffer.observations[:20, 0]).argmin(axis=1)).all()
    action, state = model.predict(STATES[0], deterministic=True)
    assert (action, state) == (model.q_values(STATES[0]).argmin(), "remembered")


def test_overridden_model_predict_is_used_in_training():
    class Right(LessonDQN):
        def predict(self, observation, *args, **kwargs):
            return np.ones(len(observation), int), None

    assert make_small_model(algorithm=Right).learn(40).replay_buffer.actions[20:40].all()


class Shifted(QNetwork):
    def forward(self, observations):
        return super().forward(observations) + 100


class ShiftedPolicy(DQNPolicy):
    def make_q_net(self):
        return Shifted(**self._update_features_extractor(self.net_args, features_extractor=None))


def test_overridden_q_network_forward_is_trained_or_rejected():
    model = make_small_model(policy=ShiftedPolicy, dueling=True).learn(25)
    assert model.logger.name_to_value["train/mean_q"] == pytest.approx(100, abs=2)
    with pytest.raises(ValueError, match="own forward"):
        make_small_model(policy=ShiftedPolicy, distributional=True).learn(25)


@pytest.mark.parametrize(
    "name",
    [
        "_update_learning_rate",
        "_update_info_buffer",
        "_store_transition",
        "_sample_action",
        "_on_step",
        "_update_current_progress_remaining",
        "dump_logs",
    ],
)
def test_sb3s_methods_are_called_as_often_as_in_stock_dqn(name):
    counts = {}
    for parent in DQN, LessonDQN:

        def count_call(self, *args, parent=parent, **kwargs):
            counts[parent] = counts.get(parent, 0) + 1
            return getattr(parent, name)(self, *args, **kwargs)

        make_small_model(Counter(), type("Mine", (parent,), {name: count_call})).learn(60)
    assert counts[LessonDQN] == counts[DQN] + (name == "dump_logs")  # and once more for the last steps


def test_overridden_update_learning_rate_takes_effect():
    class Frozen(LessonDQN):
        def _update_learning_rate(self, optimizers):
            optimizers.param_groups[0]["lr"] = 0.0

    np.testing.assert_array_equal(
        get_weights(make_small_model(algorithm=Frozen).learn(40).q_net), get_weights(make_small_model().q_net)
    )


def test_a_callback_finds_this_steps_info_and_a_policy_that_is_not_training():
    seen = []

    def record_state(callback):
        env = callback.model.env
        seen.append(
            ("episode" in env.buf_infos[0], env.actions == callback.locals["actions"], callback.model.policy.training)
        )

    make_small_model(Counter(length=3), engine="torch", learning_starts=2).learn(6, EachStep(record_state))
    assert seen == [(False, True, False), (False, True, False), (True, True, False)] * 2


@pytest.mark.parametrize("truncate", [True, False])
def test_truncate_last_traj_truncates_a_loaded_buffer(truncate):
    model = make_small_model(Counter()).learn(4)
    model.load_replay_buffer(io.BytesIO(pickle.dumps(model.replay_buffer)), truncate_last_traj=truncate)
    assert (
        model.replay_buffer.dones[:4, 0].tolist() == model.replay_buffer.timeouts[:4, 0].tolist() == [0, 0, 0, truncate]
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_numpys_numbers_give_the_same_run_as_pythons_through_a_file(engine):
    def train_model(integer, real, boolean, widths):
        network = {"net_arch": widths, "optimizer_kwargs": {"eps": real(1e-6), "betas": (real(0.8), real(0.9))}}
        settings = {
            "seed": integer(3),
            "train_freq": (integer(2), "step"),
            "n_steps": integer(2),
            "batch_size": integer(4),
        }
        settings |= {
            "gamma": real(0.5),
            "learning_rate": lambda _: real(0.01),
            "double": boolean,
            "stats_window_size": integer(5),
        }
        model = make_small_model(engine=engine, policy_kwargs=network, **settings).learn(integer(30))
        return get_weights(save_and_load(model, "CartPole-v1", tau=real(0.5)).learn(integer(30)).policy)

    np.testing.assert_array_equal(
        train_model(np.int64, np.float64, np.True_, np.array([8])), train_model(int, float, True, [8])
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"target_update_interval": 0},
        {"gradient_steps": -2},
        {"learning_starts": 1e1, "buffer_size": 1e2},
        {"exploration_initial_eps": 2},
        {"max_grad_norm": np.inf},
        {"policy_kwargs": {"optimizer_kwargs": {"fused": True, "betas": (th.tensor(0.5), th.tensor(0.9))}}},
        {"policy_kwargs": {"optimizer_class": partial(th.optim.Adam, amsgrad=True)}, "dueling": True},
    ],
)
def test_unusual_settings_that_stock_dqn_accepts_train(settings):
    model = make_small_model(**settings)
    before = get_weights(model.q_net)
    assert (get_weights(model.learn(25).q_net) != before).any()


def test_setting_passed_to_load_takes_effect_or_is_rejected():
    model = make_small_model(n_steps=3, exploration_episodes=1, he_init=True)
    assert save_and_load(model, n_steps=1).n_steps == 1
    assert save_and_load(model, exploration_steps=7).exploration_episodes is None
    assert save_and_load(model.learn(90), stats_window_size=2).ep_info_buffer.maxlen == 2
    loaded, seen = save_and_load(model, "CartPole-v1", exploration_fraction=1.0, exploration_final_eps=0.0), []
    loaded.learn(4, EachStep(lambda _: seen.append(loaded.exploration_rate)))
    assert seen == [1, 0.75, 0.5, 0.25]
    for change in {"he_init": False}, {"layer_norm": True}, {"scale_rewards": True}:
        with pytest.raises(ValueError, match="does not fit"):
            save_and_load(model, **change)


def test_channels_last_gives_the_same_weights():
    def train_model(memory_format):
        image = spaces.Box(0, 255, (3, 36, 36), np.uint8)
        model = make_small_model(Noise(image), policy="CnnPolicy", learning_rate=1e-3).learn(22)
        model.policy.to(memory_format=memory_format)
        start = get_weights(model.q_net)
        return get_weights(model.learn(2, reset_num_timesteps=False).q_net) - start

    lesson, plain = train_model(th.channels_last), train_model(th.contiguous_format)
    assert np.linalg.norm(lesson - plain) < 0.01 * np.linalg.norm(plain)


class ReusedArrayEnv(gym.Env):
    """Counts its steps in one array, which is all that it ever returns."""

    action_space = spaces.Discrete(2)

    def __init__(self, in_dict=False):
        self.count, box = np.zeros(1, np.float32), spaces.Box(0, 9, (1,))
        self.observation, self.observation_space = (
            ({"n": self.count}, spaces.Dict({"n": box})) if in_dict else (self.count, box)
        )

    def reset(self, *, seed=None, options=None):
        self.count[0] = 0
        return self.observation, {}

    def step(self, action):
        self.count += 1
        return self.observation, 0.0, False, bool(self.count[0] == 3), {}


@pytest.mark.parametrize("in_dict", [False, True])
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize, partial(VecFrameStack, n_stack=1)])
def test_an_environment_that_reuses_its_arrays_stores_its_true_last_state(wrap, in_dict):
    env = wrap(DummyVecEnv([partial(ReusedArrayEnv, in_dict)]))
    stored = (
        make_small_model(env, policy="MultiInputPolicy" if in_dict else "MlpPolicy")
        .learn(6)
        .replay_buffer.next_observations
    )
    np.testing.assert_allclose((stored["n"] if in_dict else stored)[:6].ravel(), [1, 2, 3] * 2, atol=1e-3)


def test_reused_arrays_in_a_subprocess_store_no_false_transition():
    env = SubprocVecEnv([ReusedArrayEnv], "fork")
    buffer = make_small_model(env).learn(6).replay_buffer
    env.close()
    assert (buffer.next_observations - buffer.observations)[:6].ravel().tolist() == [1] * 6
    assert buffer.timeouts[:6].ravel().tolist() == [0, 1, 1] * 2


@pytest.mark.parametrize(
    "settings", [{"algorithm": RainbowDQN, "scale_inputs": True}, {"layer_norm": True, "scale_rewards": True}]
)
def test_a_saved_policy_or_network_with_our_layers_loads_in_sb3(settings, tmp_path):
    model = make_small_model(gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: 7 * r), **settings).learn(
        28
    )
    model.policy.save(tmp_path / "policy.pkl")
    model.q_net.save(tmp_path / "network.pkl")
    policy, network = DQNPolicy.load(tmp_path / "policy.pkl", "cpu"), QNetwork.load(tmp_path / "network.pkl", "cpu")
    for loaded, target in (policy.q_net, False), (policy.q_net_target, True), (network, False):
        np.testing.assert_allclose(loaded(th.tensor(STATES)).detach(), model.q_values(STATES, target), atol=1e-4)


def test_the_progress_bar_counts_the_steps(capsys):
    make_small_model(make_vec_env("CartPole-v1", 2)).learn(24, progress_bar=True)
    assert "24/24" in capsys.readouterr().out


def test_auto_selects_the_engine_by_size_and_prints_the_reason(capsys):
    wide = {"policy_kwargs": {"net_arch": [512, 512]}, "verbose": 1}
    assert [make_small_model(batch_size=size, **wide).active_engine for size in (8, 1024)] == ["compiled", "torch"]
    make_small_model(verbose=1, policy_kwargs={"activation_fn": th.nn.ELU}).learn(3).learn(3)
    printed = capsys.readouterr().out
    assert (printed.count("torch is faster"), printed.count("because the network has a ELU")) == (1, 1)
