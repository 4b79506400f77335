"""A user's code takes effect or is rejected, and does not turn the fused update off needlessly."""

import io

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy
from toys import ENGINES, Counter, EachStep, get_weights, make_small_model, record_batches

from sb3_dqn_lessons import LessonDQN, check_agent
from sb3_dqn_lessons.agent.compatibility import ModelSignature
from sb3_dqn_lessons.agent.hook_validation import compute_digest


class NoisyLinear(th.nn.Linear):
    def __init__(self, in_features, out_features, sigma):
        super().__init__(in_features, out_features)
        self.sigma = th.nn.Parameter(th.full((out_features,), sigma))

    def forward(self, inputs):
        return super().forward(inputs) + self.training * self.sigma * th.randn_like(self.sigma)


class NoisyPolicy(DQNPolicy):
    def make_q_net(self):
        network = super().make_q_net()
        network.q_net[-1] = NoisyLinear(64, int(self.action_space.n), sigma=0.25)
        return network


@pytest.mark.parametrize(("switches", "size"), [({"dueling": True}, 3), ({"distributional": True, "n_atoms": 5}, 10)])
def test_a_custom_output_layer_is_widened_trained_and_loaded(switches, size):
    model = make_small_model(policy=NoisyPolicy, he_init=True, **switches)
    layer = model.q_net.q_net[4]
    assert layer.sigma.tolist() == [0.25] * size
    model.learn(25).save(file := io.BytesIO())
    assert (layer.sigma != 0.25).any()
    assert th.equal(LessonDQN.load(file).q_net.q_net[4].sigma, layer.sigma)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_he_init_keeps_a_pretrained_extractor(requires_grad):
    class Pretrained(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 8)
            self.encoder = th.nn.Linear(4, 8).requires_grad_(requires_grad)
            th.nn.init.ones_(self.encoder.weight)

    network = make_small_model(he_init=True, policy_kwargs={"features_extractor_class": Pretrained}).q_net
    assert (network.features_extractor.encoder.weight == 1).all()
    assert not network.q_net[0].bias.any()


class OverriddenTrain(LessonDQN):
    def train(self, gradient_steps, batch_size=100):
        self.q_net.train()
        self.policy.optimizer.zero_grad()
        self.q_net(self.replay_buffer.sample(batch_size).observations).square().mean().backward()
        self.policy.optimizer.step()


@pytest.mark.parametrize(
    "switch",
    [{"double": True}, {"prioritized": True}, {"replay": False}, {"target_network": False}, {"scale_inputs": True}],
)
def test_switches_that_an_overridden_train_ignores_are_rejected(switch):
    with pytest.raises(ValueError, match=f"{next(iter(switch))}=.* would have no effect"):
        make_small_model(algorithm=OverriddenTrain, **switch).learn(23)


def test_an_overridden_train_may_read_the_switch_or_call_super():
    class ReadsDouble(OverriddenTrain):
        def train(self, gradient_steps, batch_size=100):
            super().train(gradient_steps, batch_size * (1 + self.double))

    class Delayed(LessonDQN):
        def train(self, gradient_steps, batch_size=100):
            if self.num_timesteps > 25:
                super().train(gradient_steps, batch_size)

    assert make_small_model(algorithm=ReadsDouble, double=True).learn(25).num_timesteps == 25
    assert make_small_model(algorithm=Delayed, double=True, engine="torch").learn(30)._n_updates == 5


@pytest.mark.parametrize(
    ("name", "method", "hook"),
    [
        ("choose_action", lambda self, q, rng: q.argmin(1), "choose_actions"),
        ("td_target", lambda self, batch: batch.rewards, "td_targets"),
        ("_td_targets", lambda self, batch: batch.rewards, "td_targets"),
        ("replay_index", lambda self, n_stored, size, rng: None, "replay_indices"),
        ("compute_losses", lambda self, q_values, targets, batch: None, "compute_loss"),
    ],
)
def test_a_misspelt_hook_is_rejected(name, method, hook):
    with pytest.raises(ValueError, match=f"{name}.*Rename it to {hook}"):
        check_agent(type("Misspelt", (LessonDQN,), {name: method}))


def test_helpers_named_like_hooks_are_accepted():
    class Helpers(LessonDQN):
        def choose_action(self, observation):
            return self.predict(observation)[0]

        def td_target(self, batch):
            return batch.rewards

        def report_targets(self, batch):
            return self.td_target(batch)

    assert make_small_model(algorithm=Helpers).choose_action(np.zeros(4)) in (0, 1)


def test_the_digest_ignores_docstrings_and_comments_only():
    def add_1(value):
        """One text."""
        return value + 1

    def add_1_again(value):
        """Another text."""
        return value + 1  # and a comment

    def add_2(value):
        """One text."""
        return value + 2

    assert compute_digest(add_1) == compute_digest(add_1_again) != compute_digest(add_2)


@pytest.mark.parametrize(("read_only", "expected_count"), [(False, 30), (True, 0)])
def test_callback_keeps_the_fused_update_and_is_verified_once_per_step(read_only, expected_count, monkeypatch):
    calls, original = [], ModelSignature.matches_policy
    monkeypatch.setattr(ModelSignature, "matches_policy", lambda self: calls.append(1) or original(self))
    counts, callback = [], EachStep(lambda _: counts.append(len(calls)))
    callback.read_only = read_only
    model = make_small_model()
    monkeypatch.setattr(type(model._get_plan().engine), "apply_update", None)  # only the unfused update calls it
    assert model.learn(31, [callback])._n_updates == 11
    assert counts[-1] - counts[0] == expected_count


@pytest.mark.parametrize("event", ["_on_training_start", "_on_rollout_start", "_on_step", "_on_rollout_end"])
def test_a_setting_changed_in_any_event_applies_to_the_next_update(event):
    def set_gamma(callback):
        callback.model.gamma = 0.5
        return True

    callback = type("Changer", (BaseCallback,), {"_on_step": lambda _: True, event: set_gamma})()
    np.testing.assert_array_equal(
        *(get_weights(m.q_net) for m in (make_small_model().learn(30, callback), make_small_model(gamma=0.5).learn(30)))
    )


def test_n_steps_and_gamma_are_annealed_geometrically():
    settings = {"initial_n_steps": 16, "n_steps": 1, "initial_gamma": 0.2, "gamma": 0.95, "learning_starts": 0}
    model = make_small_model(Counter(length=999), **settings)
    model.replay_indices, batches = lambda n_stored, size, rng: np.zeros(size, int), record_batches(model)
    model.learn(80)
    assert [batches[step - 1].discounts[0] for step in (15, 30, 60, 80)] == pytest.approx([0.6**8, 0.8**4, 0.95, 0.95])
    fused, unfused = make_small_model(**settings), make_small_model(**settings)
    record_batches(unfused)
    np.testing.assert_array_equal(get_weights(fused.learn(60).q_net), get_weights(unfused.learn(60).q_net))


def test_frame_stacking_outside_vec_normalize_stores_what_the_agent_saw():
    env, seen = VecFrameStack(VecNormalize(DummyVecEnv([Counter])), 2), []
    model = make_small_model(env)
    batches = record_batches(model)
    model.learn(25, EachStep(lambda callback: seen.append(callback.model._last_obs[0].copy())))
    np.testing.assert_array_equal(model.replay_buffer.observations[:25, 0], seen)
    assert model.replay_buffer.rewards[:25, 0].tolist() == list(range(1, 26))
    assert all(row.tolist() in np.array(seen).tolist() for row in batches[-1].observations)
    assert batches[-1].rewards.max() <= env.normalize_reward(np.array(25.0)) * 1.001


def test_images_are_transposed_outside_vec_normalize():
    env = make_vec_env(FakeImageEnv, env_kwargs={"screen_height": 36, "screen_width": 36})
    model = make_small_model(VecNormalize(env, norm_obs=False), policy="CnnPolicy").learn(22)
    assert (model._n_updates, model.replay_buffer.observations.shape[2:]) == (2, (1, 36, 36))


def test_weights_move_between_compiled_and_plain_networks():
    model, plain = make_small_model(seed=1), make_small_model()
    model.q_net = model.policy.q_net = th.compile(model.q_net, backend="eager")
    model.save(file := io.BytesIO())
    np.testing.assert_array_equal(get_weights(LessonDQN.load(file).q_net), get_weights(model.q_net))
    model.set_parameters(plain.get_parameters())
    np.testing.assert_array_equal(get_weights(model.q_net), get_weights(plain.q_net))


@pytest.mark.parametrize("engine", ENGINES)
def test_train_bootstraps_on_a_buffer_filled_by_hand(engine):
    settings = {"gamma": 0.5, "learning_rate": 0.01, "target_update_interval": 10, "policy_kwargs": {"net_arch": [8]}}
    model = LessonDQN("MlpPolicy", Counter(), engine=engine, device="cpu", seed=0, buffer_size=9, **settings)
    with pytest.raises(ValueError, match="replay_buffer is empty"):
        model.train(1)
    state = np.ones((1, 2), np.float32)
    for action in 0, 1:
        model.replay_buffer.add(state, state, np.array([action]), np.array([action]), np.array([False]), [{}])
    model.train(200, 16)
    np.testing.assert_allclose(model.q_values(state), [[1, 2]], atol=0.1)


def test_a_subclass_can_store_into_a_second_buffer():
    class SplitsBuffer(LessonDQN):
        def _store_transition(self, replay_buffer, *step):
            super()._store_transition(other if self.num_timesteps % 2 else replay_buffer, *step)

    other = make_small_model(Counter()).replay_buffer
    buffers = other, make_small_model(Counter(), SplitsBuffer).learn(6).replay_buffer
    assert [buffer.rewards[:4, 0].tolist() for buffer in buffers] == [[1, 3, 5, 0], [2, 4, 6, 0]]
