"""With masked=True, no illegal action is taken or bootstrapped from."""

import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecNormalize
from toys import ENGINES, Counter, Noise, get_weights, make_small_model, record_batches

from sb3_dqn_lessons import LessonDQN, export_policy, train
from sb3_dqn_lessons.callbacks import BestModelCallback, HealthCallback, ValueBiasCallback
from sb3_dqn_lessons.exported import ExportedPolicy

MASKS = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]], np.int8)


class Ring(gym.Env):
    """Three states in a ring, with one illegal action each. Every step pays 1, and a time limit comes after four."""

    observation_space, action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(3)

    def __init__(self):
        self.mask = np.zeros(3, np.int8)  # reused, as people do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.get_observation()

    def get_observation(self):
        self.mask[:] = MASKS[self.t % 3]
        return np.eye(3, dtype=np.float32)[self.t % 3], {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action], "illegal action"
        self.t += 1
        observation, info = self.get_observation()
        return observation, 1.0, False, self.t == 4, info


class RingWithMethod(Ring):
    def get_observation(self):
        return super().get_observation()[0], {}

    def action_masks(self):
        return self.mask


def make_biased_model(env, **settings):
    """Return a linear model that starts by valuing each state's illegal action at 100."""
    model = make_small_model(env, masked=True, gamma=0.5, policy_kwargs={"net_arch": []}, **settings)
    for network in model.q_net, model.q_net_target:
        network.q_net[0].weight.data += model.q_net.q_net[0].weight.new_tensor(100 * (1 - MASKS.T))
    return model


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "switches", [{}, {"double": True, "n_steps": 3, "prioritized": True}, {"replay": False, "target_network": False}]
)
@pytest.mark.parametrize("env", [Ring, RingWithMethod])
def test_values_are_those_of_the_legal_actions(env, switches, engine):
    model = make_biased_model(
        env(), engine=engine, learning_rate=lambda left: 0.1 * left, exploration_final_eps=0.5, **switches
    )
    q = model.learn(300).q_values(np.eye(3))
    np.testing.assert_allclose(q[MASKS == 1], 2, atol=0.1)
    assert q[MASKS == 0].min() > 90


def test_c51_bootstraps_only_from_legal_actions():
    model = make_small_model(
        Ring(),
        masked=True,
        distributional=True,
        n_atoms=11,
        support=(0, 10),
        gamma=0.5,
        learning_rate=0.1,
        policy_kwargs={"net_arch": []},
    )
    for network in model.q_net, model.q_net_target:
        network.q_net[0].weight.data.view(3, 11, 3)[:, -1] += network.q_net[0].weight.new_tensor(99 * (1 - MASKS.T))
    np.testing.assert_allclose(model.learn(400).q_values(np.eye(3)), np.where(MASKS, 2, 10), atol=0.3)


@pytest.mark.parametrize("env", [Ring, RingWithMethod])
@pytest.mark.parametrize("kind", ["plain", "normalised", "processes"])
def test_each_transition_stores_the_masks_of_both_its_states(kind, env):
    envs = SubprocVecEnv([env] * 2, "fork") if kind == "processes" else DummyVecEnv([env] * 2)
    model = make_small_model(
        VecNormalize(envs, norm_obs=False) if kind == "normalised" else envs, masked=True, n_steps=2, buffer_size=30
    )
    batches = record_batches(model)
    model.learn(50).learn(22)
    envs.close()
    assert any(batch.truncated.any() for batch in batches)
    for batch in batches:
        np.testing.assert_array_equal(batch.masks, MASKS[batch.observations.argmax(1)])
        np.testing.assert_array_equal(batch.next_masks, MASKS[batch.next_observations.argmax(1)])


class Lesson(LessonDQN):
    def td_targets(self, batch):
        assert ((self.q_values(batch.observations) == -np.inf) == ~batch.masks).all()
        return batch.rewards + batch.discounts * self.q_values(batch.next_observations, target=True).max(axis=1)


def test_hooks_see_minus_infinity():
    lesson, plain = (make_biased_model(Ring(), algorithm=cls).learn(60) for cls in (Lesson, LessonDQN))
    np.testing.assert_array_equal(get_weights(lesson.q_net), get_weights(plain.q_net))
    lesson.choose_actions = lambda q, rng: q.argmin(axis=1)
    with pytest.raises(ValueError, match="choose_actions returned an illegal action"):
        lesson.learn(25)
    plain.td_targets = lambda batch: plain.q_values(batch.next_observations.copy()).max(axis=1)
    with pytest.raises(ValueError, match="pass action_masks"):
        plain.train(1, 8)


def test_predict_and_the_export_need_a_mask_and_obey_it(tmp_path):
    model = make_biased_model(Ring())
    export_policy(model, tmp_path / "policy.json")
    exported = ExportedPolicy(tmp_path / "policy.json")
    for act in model.predict, exported.actions:
        with pytest.raises(ValueError, match="action_masks"):
            act(np.eye(3))
    greedy = model.predict(np.eye(3), deterministic=True, action_masks=MASKS)[0]
    assert MASKS[range(3), greedy].all()
    assert (exported.actions(np.eye(3), MASKS) == greedy).all()
    assert set(model.predict(np.tile([1, 0, 0], (99, 1)), action_masks=np.tile(MASKS[0], (99, 1)))[0]) == {0, 1}


@pytest.mark.parametrize(
    ("mask", "message"), [([0, 0, 0], "allows no action"), ([1, 1], "each of the 3"), ([0, 2, 1], "True or 1")]
)
def test_a_bad_mask_is_an_error(mask, message):
    env = RingWithMethod()
    env.action_masks = lambda: mask if env.t == 2 else env.mask
    with pytest.raises(ValueError, match=message):
        make_small_model(env, masked=True).learn(9)
    with pytest.raises(ValueError, match="needs an environment with"):
        make_small_model(masked=True).learn(9)


@pytest.mark.parametrize("terminates", [True, False])
def test_a_last_state_may_have_no_legal_action(terminates):
    class Ends(Ring):
        def step(self, action):
            observation, reward, _, is_done, info = super().step(action)
            self.mask *= not is_done
            return observation, reward, is_done and terminates, is_done, info

    model = make_small_model(Ends(), Lesson, masked=True).learn(40)
    assert model.replay_buffer.dones[3::4][:10].all()
    assert not model.replay_buffer.timeouts.any()


def test_masks_are_saved_with_the_buffer_and_required_on_loading():
    model, file = make_biased_model(Ring()).learn(28), io.BytesIO()
    model.save(file)
    loaded = LessonDQN.load(file, Ring())
    unmasked = make_small_model(Noise(Ring.observation_space)).learn(1).replay_buffer
    with pytest.raises(ValueError, match="without action masks"):
        loaded.load_replay_buffer(io.BytesIO(pickle.dumps(unmasked)))
    loaded.load_replay_buffer(io.BytesIO(pickle.dumps(model.replay_buffer)))
    np.testing.assert_array_equal(*(get_weights(m.learn(9, reset_num_timesteps=False).q_net) for m in (model, loaded)))


@pytest.mark.parametrize("env", [Ring, RingWithMethod])
def test_the_callbacks_and_a_resumed_run_take_only_legal_actions(env, tmp_path):
    best, bias = BestModelCallback(env, None, 20, 2, n_final_episodes=2), ValueBiasCallback(env, 20)
    health = HealthCallback(20, verbose=0)
    make_biased_model(env(), target_update_interval=1).learn(45, [best, bias, health])
    assert (best.fresh_score, [finding.kind for finding in health.findings]) == (4, [])
    assert abs(bias.measurements[-1].predicted) < 5
    small = {
        "env": env,
        "masked": True,
        "out": tmp_path,
        "learning_starts": 20,
        "n_final_episodes": 2,
        "score_episodes": 2,
    }
    train("steady", total_timesteps=32, **small)
    resumed = train("steady", total_timesteps=40, resume=True, **small)
    assert (resumed.score, resumed.model._n_updates) == (4, 20)


class MasksFromWrapper(VecEnvWrapper):
    """Allows only the action that is the parity of the step count within the episode."""

    def reset(self):
        self.last = self.venv.reset()
        return self.last

    def step_wait(self):
        self.last, *rest = self.venv.step_wait()
        return self.last, *rest

    def has_attr(self, name):
        return name == "action_masks" or self.venv.has_attr(name)

    def env_method(self, name, *args, **kwargs):
        return [np.arange(2) == observation[1] % 2 for observation in self.last]


def test_masks_from_a_vec_env_wrapper_match_their_states_across_time_limits():
    buffer = make_small_model(MasksFromWrapper(DummyVecEnv([Counter])), masked=True).learn(30).replay_buffer
    np.testing.assert_array_equal(buffer.actions[:30, 0, 0], buffer.observations[:30, 0, 1] % 2)
    np.testing.assert_array_equal(buffer.next_masks[:30, 0, 1], buffer.next_observations[:30, 0, 1] % 2)
