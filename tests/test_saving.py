import io
import itertools
import random
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import ENGINES, SMALL_SETTINGS, Counter, EachStep, get_weights, make_small_model

from sb3_dqn_lessons import LessonDQN, NaiveDQN, RainbowDQN
from sb3_dqn_lessons.exported import ExportedPolicy

STATES = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
PARTS = {"double": True, "dueling": True, "prioritized": True, "n_steps": 3, "distributional": True}
COMBINATIONS = [dict(chosen) for n in range(6) for chosen in itertools.combinations(PARTS.items(), n)]
ABLATIONS = [{"replay": False}, {"target_network": False}, {"scale_inputs": True, "he_init": True, "loss": "mse"}]
ABLATIONS += [{"layer_norm": True, "scale_rewards": True, "persistent": True}]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("switches", COMBINATIONS + ABLATIONS, ids=lambda switches: "+".join(switches))
def test_loaded_model_continues_identically(switches, engine, tmp_path):
    model = make_small_model(
        Counter(), engine=engine, exploration_steps=40, policy_kwargs={"net_arch": [8]}, **switches
    ).learn(28)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = LessonDQN.load(tmp_path / "model", Counter(first=28))
    loaded.load_replay_buffer(tmp_path / "buffer")
    before = get_weights(loaded.q_net)
    for agent in model, loaded:
        agent.learn(7, reset_num_timesteps=False)
    assert loaded.exploration_rate == model.exploration_rate
    assert (get_weights(loaded.q_net) != before).any()
    np.testing.assert_array_equal(get_weights(loaded.policy), get_weights(model.policy))


def test_a_failed_save_keeps_the_earlier_file(tmp_path):
    model = make_small_model()
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model.lock = model.replay_buffer.lock = threading.Lock()
    for save, name in (model.save, "model"), (model.save_replay_buffer, "buffer"):
        with pytest.raises(TypeError):
            save(tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_resumed_model_refills_an_empty_buffer_first():
    file = io.BytesIO()
    make_small_model().learn(50).save(file)
    model = LessonDQN.load(file, "CartPole-v1")
    assert model.learn(20, reset_num_timesteps=False)._n_updates == 30
    assert model.learn(5, reset_num_timesteps=False)._n_updates == 35


def test_stock_dqn_loads_a_saved_model_without_this_package(tmp_path):
    model = make_small_model(
        algorithm=NaiveDQN, loss="mse", max_grad_norm=None, exploration_episodes=5, he_init=True
    ).learn(40)
    model.save(tmp_path / "model")
    np.save(tmp_path / "states", STATES)
    script = """
import sys; sys.modules["sb3_dqn_lessons"] = sys.modules["numba"] = None
import gymnasium, numpy, torch, warnings
from stable_baselines3 import DQN
warnings.simplefilter("error", UserWarning)
model = DQN.load("model", gymnasium.make("CartPole-v1"), device="cpu")
numpy.save("q", model.q_net(torch.tensor(numpy.load("states.npy"))).detach())
model.learn(30)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "q.npy"), model.q_values(STATES), atol=1e-5)
    assert LessonDQN.load(tmp_path / "model").max_grad_norm is None


@pytest.mark.filterwarnings("error")
def test_files_of_stock_dqn_are_loaded(tmp_path):
    stock = make_small_model(algorithm=DQN, n_steps=3, exploration_fraction=0.9).learn(40)
    stock.save(tmp_path / "model")
    model = LessonDQN.load(tmp_path / "model", "CartPole-v1", double=True)
    np.testing.assert_allclose(model.q_values(STATES), stock.q_net(th.tensor(STATES)).detach(), atol=1e-5)
    rates = []
    model.learn(400, EachStep(lambda cb: rates.append(cb.model.exploration_rate)), reset_num_timesteps=False)
    assert (set(rates), model.n_steps, model._n_updates) == ({0.05}, 3, 20 + 380)


def test_loading_preserves_the_global_generators(tmp_path):
    make_small_model(algorithm=RainbowDQN).save(tmp_path / "model")
    samples = []
    for load in False, True:
        random.seed(5), np.random.seed(5), th.manual_seed(5)
        if load:
            RainbowDQN.load(tmp_path / "model")
        samples.append((random.random(), np.random.rand(), th.rand(1).item()))
    assert samples[0] == samples[1]


def test_a_resumed_run_does_not_repeat_its_first_start_state(tmp_path):
    model = make_small_model().learn(30)
    model.save(tmp_path / "model")
    first, second = (LessonDQN.load(tmp_path / "model", "CartPole-v1").env.reset() for _ in range(2))
    assert (first == second).all()
    assert (first != model.replay_buffer.observations[0]).all()


def test_wrong_files_and_keywords_are_rejected(tmp_path):
    make_small_model().save(tmp_path / "model")
    with pytest.raises(ValueError, match="mean 'learning_rate'"):
        LessonDQN.load(tmp_path / "model", learning_rat=0.1)
    with pytest.raises(ValueError, match="dueling=True does not fit"):
        LessonDQN.load(tmp_path / "model", dueling=True)
    with pytest.raises(ValueError, match="newer"):
        LessonDQN.load(tmp_path / "model", custom_objects={"_format": 99})
    PPO("MlpPolicy", "CartPole-v1").save(tmp_path / "ppo")
    with pytest.raises(ValueError, match="not a DQN"):
        LessonDQN.load(tmp_path / "ppo")
    make_small_model(make_vec_env("CartPole-v1", 2)).save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="2 environment"):
        make_small_model().load_replay_buffer(tmp_path / "buffer")


def test_logs_reach_the_last_step_and_a_resume_reuses_its_log_directory(tmp_path):
    first, second = (
        LessonDQN("MlpPolicy", Counter(), tensorboard_log=str(tmp_path), **SMALL_SETTINGS).learn(30) for _ in range(2)
    )
    first.save(tmp_path / "model")

    def raise_interrupt(callback):
        if callback.num_timesteps == 65:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        LessonDQN.load(tmp_path / "model", Counter()).learn(99, EachStep(raise_interrupt), reset_num_timesteps=False)
    last = [
        EventAccumulator(str(tmp_path / name)).Reload().Scalars("train/loss")[-1].step for name in ("DQN_1", "DQN_2")
    ]
    assert last == [65, 30]
    assert "train/loss" in second.logger.name_to_value


def test_priorities_cover_each_environment_and_whatever_others_add():
    model = make_small_model(make_vec_env("CartPole-v1", 3), prioritized=True, batch_size=64).learn(90)
    buffer = model.replay_buffer
    leaves = buffer.priority_tree[512:]
    assert len(set(leaves[:60])) > 50
    assert not leaves[90:].any()
    env = make_vec_env(lambda: gym.make("CartPole-v1"), 3)
    buffer.add(env.reset(), env.reset(), np.zeros(3), np.ones(3), np.zeros(3), [{}] * 3)
    model.replay_indices(93, 1, np.random.default_rng(0))
    tree = buffer.priority_tree
    np.testing.assert_array_equal(tree[512:606], [*leaves[:90], *[tree[0]] * 3, 0])


class EvenSteps(Counter):
    def action_masks(self):
        return np.array([True, self.t % 2 == 0])


@pytest.mark.parametrize(
    ("directory", "q", "actions"),
    [
        ("agent_v1", [1510.9503, 1498.0593], [0, 0, 1, 0, 1, 1, 1]),
        ("agent_v2", [-4.731666, 11.576198], [0, 0, 1, 0, 1, 0, 1]),
    ],
)
def test_stored_model_and_buffer_resume_as_in_the_release_that_wrote_them(directory, q, actions):
    directory = Path(__file__).parent / "fixtures" / directory
    model = LessonDQN.load(directory / "model.zip", EvenSteps(first=28))
    model.load_replay_buffer(directory / "buffer.pkl")
    np.testing.assert_allclose(model.q_values([3, 3]), [q], rtol=1e-5)
    for path in directory.glob("policy.json"):
        np.testing.assert_allclose(ExportedPolicy(path).q_values([3, 3]), [q], rtol=1e-5)
    model.learn(7, reset_num_timesteps=False)
    assert model.replay_buffer.actions[28:35].ravel().tolist() == actions
    assert (model.exploration_rate, model._n_updates) == (pytest.approx(0.6675), 15)


def test_a_model_of_format_1_keeps_the_scaling_of_its_warm_up(tmp_path):
    LessonDQN.load(Path(__file__).parent / "fixtures/agent_v1/model.zip").save(tmp_path / "again")
    model = LessonDQN.load(tmp_path / "again", Counter(first=28)).learn(300, reset_num_timesteps=False)
    assert model.scale_inputs == "warm-up"
    np.testing.assert_allclose(model.q_net.q_net[0].scaling, [[10, 3], [6.0553007, 2]])
