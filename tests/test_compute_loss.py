"""The compute_loss hook, and the modules and optimisers that a subclass keeps as attributes."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from toys import TAXI_ID, Counter, get_weights, make_small_model

from sb3_dqn_lessons import LessonDQN
from sb3_dqn_lessons.probes import Script, Scripted


class Conservative(LessonDQN):
    def __init__(self, *args, penalty=0.1, **kwargs):
        self.penalty = penalty
        super().__init__(*args, **kwargs)

    def compute_loss(self, q_values, targets, batch):
        selected = q_values.gather(1, batch.actions[:, None])[:, 0]
        return super().compute_loss(q_values, targets, batch) + self.penalty * (q_values.logsumexp(1) - selected)


@pytest.mark.parametrize(
    ("env", "switches"),
    [
        ("CartPole-v1", {"double": True, "n_steps": 3, "prioritized": True}),
        (TAXI_ID, {"masked": True, "loss": "mse", "scale_rewards": True}),
    ],
)
def test_zero_penalty_matches_the_compiled_engine(env, switches):
    models = [
        make_small_model(env, cls, exploration_final_eps=1, **switches | extra).learn(50)
        for cls, extra in ((Conservative, {"penalty": 0}), (LessonDQN, {}))
    ]
    assert [model.active_engine for model in models] == ["torch", "compiled"]
    np.testing.assert_allclose(*(get_weights(model.q_net) for model in models), atol=2e-5)


def test_regulariser_reaches_its_known_minimum_with_overridden_targets():
    class Shrunk(LessonDQN):
        def td_targets(self, batch):
            return 3 * batch.rewards

        def compute_loss(self, q_values, targets, batch):
            return super().compute_loss(q_values, targets, batch) + 2 * q_values[:, 0] ** 2

    env = Scripted([[2]], [Script([0, 0], terminates=True)])
    settings = {"loss": "mse", "learning_rate": 0.02, "policy_kwargs": {"net_arch": [8]}, "scale_rewards": True}
    model = make_small_model(env, Shrunk, **settings).learn(150)
    assert model.q_values(np.ones(1)).item() == pytest.approx(2, abs=0.02)  # (q - 6)^2 + 2 q^2
    assert model.logger.name_to_value["train/loss"] == pytest.approx(24, rel=0.01)


def test_illegal_actions_do_not_enter_the_loss():
    class OneLegalAction(Counter):
        def action_masks(self):
            return [True, False]

    models = [
        make_small_model(OneLegalAction(), Conservative, masked=True, penalty=penalty).learn(25) for penalty in (0, 5)
    ]
    np.testing.assert_allclose(*(get_weights(model.q_net) for model in models), atol=1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda q: q.mean(), r"shape \(8,\), got shape \(\)"),
        (lambda q: None, "got NoneType"),
        (lambda q: q[:, 0].detach(), "no gradient"),
        (lambda q: q[:, 0] / 0, "NaN or infinity at step 21"),
    ],
)
def test_invalid_loss_is_rejected_before_the_update(body, message):
    model = make_small_model(
        algorithm=type("Invalid", (LessonDQN,), {"compute_loss": lambda self, q, targets, batch: body(q)})
    )
    before = get_weights(model.q_net)
    with pytest.raises(ValueError, match=f"compute_loss.*{message}"):
        model.learn(21)
    np.testing.assert_array_equal(get_weights(model.q_net), before)


@pytest.mark.parametrize("settings", [{"distributional": True}, {"engine": "compiled"}])
def test_settings_that_would_bypass_the_hook_are_rejected(settings):
    with pytest.raises(ValueError, match="compute_loss"):
        make_small_model(algorithm=Conservative, **settings)


class RewardPredictor(LessonDQN):
    """Trains a second network, which it builds in the method named by ``built_in``."""

    def __init__(self, *args, built_in="_setup_model", has_optimizer=True, **kwargs):
        self.built_in, self.has_optimizer = built_in, has_optimizer
        super().__init__(*args, **kwargs)
        if built_in == "__init__":
            self.build_predictor()

    def _setup_model(self):
        super()._setup_model()
        if self.built_in == "_setup_model":
            self.build_predictor()

    def build_predictor(self):
        self.heads, self.offset = [th.nn.Linear(2, 1)], th.nn.Parameter(th.zeros(()))
        if self.has_optimizer:
            self.head_optimizer = th.optim.Adam([*self.heads[0].parameters(), self.offset], lr=0.01)

    def compute_loss(self, q_values, targets, batch):
        if not hasattr(self, "heads"):
            self.build_predictor()
        errors = self.heads[0](batch.observations)[:, 0] + self.offset - batch.rewards
        return super().compute_loss(q_values, targets, batch) + errors**2


@pytest.mark.parametrize("built_in", ["_setup_model", "__init__", "compute_loss"])
def test_attribute_modules_train_and_resume_exactly(built_in):
    model = make_small_model(Counter(), RewardPredictor, built_in=built_in).learn(28)
    model.save(file := io.BytesIO())
    model.save_replay_buffer(buffer := io.BytesIO())
    loaded = RewardPredictor.load(file, Counter(first=28))
    loaded.load_replay_buffer(io.BytesIO(buffer.getvalue()))
    before = get_weights(model.heads[0])
    for agent in model, loaded:
        agent.learn(5, reset_num_timesteps=False)
    assert (get_weights(model.heads[0]) != before).all()
    np.testing.assert_array_equal(get_weights(loaded.heads[0]), get_weights(model.heads[0]))
    assert loaded.offset.item() == model.offset.item() != 0
    assert LessonDQN.load(file).q_values([0, 0]).shape == (1, 2)


def test_a_module_that_no_optimiser_holds_is_rejected():
    with pytest.raises(ValueError, match=r"self\.heads, but no optimiser"):
        make_small_model(Counter(), RewardPredictor, has_optimizer=False).learn(21)


def test_a_module_in_the_policys_optimiser_is_stepped_once_and_restored():
    class Shared(LessonDQN):
        def _setup_model(self):
            super()._setup_model()
            self.head, self.teacher = th.nn.Linear(2, 1), th.nn.Linear(2, 1)
            self.policy.optimizer.add_param_group({"params": self.head.parameters()})

        def compute_loss(self, q_values, targets, batch):
            expected = self.teacher(q_values).detach()
            return super().compute_loss(q_values, targets, batch) + (self.head(q_values) - expected)[:, 0] ** 2

    make_small_model(gym.make("CartPole-v1"), Shared).learn(25).save(file := io.BytesIO())
    loaded = Shared.load(file, "CartPole-v1")
    assert loaded.policy.optimizer.state[loaded.head.weight]["step"] == 5
