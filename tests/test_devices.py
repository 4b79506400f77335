"""The choice of device, and training on a GPU where there is one."""

import io
from unittest.mock import patch

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from toys import TAXI_ID, Noise, get_weights, make_small_model

from sb3_dqn_lessons import LessonDQN

requires_cuda = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")


class Regularised(LessonDQN):
    def compute_loss(self, q_values, targets, batch):
        return super().compute_loss(q_values, targets, batch) + q_values.square().mean(1)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "cpu"),
        ({"distributional": True, "scale_inputs": True}, "cpu"),
        ({"batch_size": 100_000, "engine": "compiled"}, "cpu"),
        ({"batch_size": 100_000}, "cuda"),
        ({"engine": "torch"}, "cuda"),
        ({"algorithm": Regularised}, "cuda"),
        ({"policy_kwargs": {"activation_fn": th.nn.ELU}}, "cuda"),
        ({"device": "cuda"}, "cuda"),
    ],
)
def test_auto_device_is_the_cpu_exactly_when_the_compiled_engine_runs(settings, expected):
    reference = make_small_model(**settings | {"device": "cpu"})
    with patch("torch.cuda.is_available", return_value=True), patch.object(th.nn.Module, "to", lambda self, *_: self):
        model = make_small_model(**{"device": "auto"} | settings)
    assert model.device.type == expected
    np.testing.assert_array_equal(get_weights(model.q_net), get_weights(reference.q_net))


class AcceleratorErrors(th.Tensor):
    """Acts as a tensor on an accelerator, and counts the reads that would wait for it."""

    is_cpu, read_count = False, 0

    def cpu(self):
        self.read_count += 1
        return self.as_subclass(th.Tensor)


def test_priorities_read_an_accelerators_errors_only_when_next_needed():
    priorities = make_small_model(prioritized=True).learn(20)._get_plan().priorities
    priorities.compute_weights(np.array([3, 5]), beta=1)
    errors = th.tensor([4.0, 16.0]).as_subclass(AcceleratorErrors)
    priorities.update_priorities(errors, alpha=0.5)
    assert errors.read_count == 0
    np.testing.assert_allclose(priorities.compute_weights(np.array([5, 3]), beta=1), [0.5, 1], rtol=1e-5)
    assert errors.read_count == 1


def make_image_env():
    return VecFrameStack(make_vec_env(lambda: Noise(spaces.Box(0, 255, (36, 36, 1), np.uint8)), 2), 4)


@requires_cuda
@pytest.mark.parametrize(
    "settings",
    [
        {"double": True, "dueling": True, "n_steps": 3, "learning_rate": lambda left: 1e-3 * left},
        {"distributional": True, "scale_inputs": True, "prioritized": True},
        {"scale_rewards": True, "he_init": True, "policy_kwargs": {"optimizer_class": th.optim.RMSprop}},
        {"algorithm": Regularised, "env": TAXI_ID, "masked": True},
        {"policy": "CnnPolicy", "env": make_image_env, "initial_n_steps": 3, "initial_gamma": 0.9},
        {"munchausen": True, "small_output_init": True, "scale_rewards": True},
    ],
)
def test_cuda_agrees_with_the_cpu(settings, monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)
    changes = []
    for device in "cuda", "cpu":
        env = settings.get("env", "CartPole-v1")
        model = make_small_model(
            **settings | {"env": env() if callable(env) else env}, device=device, exploration_final_eps=1
        )
        start = get_weights(model.q_net)
        changes.append(get_weights(model.learn(50).q_net) - start)
    assert np.linalg.norm(changes[0] - changes[1]) < 0.05 * np.linalg.norm(changes[1])


@requires_cuda
def test_cuda_update_does_not_synchronise():
    model = make_small_model(
        make_image_env(), policy="CnnPolicy", device="cuda", prioritized=True, munchausen=True
    ).learn(60)
    plan = model._get_plan()
    assert model.replay_buffer.pool.frames.is_cuda
    plan.priorities.set_max_priority()  # as the step before an update does
    th.cuda.set_sync_debug_mode("error")
    try:
        loss, _, errors = model._run_update(plan, 8, 1.0)
        model._finish_update(plan, loss, errors)
    finally:
        th.cuda.set_sync_debug_mode("default")
    assert loss.is_cuda and loss.isfinite()


@requires_cuda
def test_cuda_nan_loss_raises_and_leaves_finite_weights():
    model = make_small_model(device="cuda").learn(30)
    next(model.q_net_target.parameters()).data.fill_(np.nan)
    with pytest.raises(FloatingPointError):
        model.learn(5, reset_num_timesteps=False)
    assert np.isfinite(get_weights(model.q_net)).all()


@requires_cuda
@pytest.mark.parametrize("device", ["auto", "cuda", "cpu"])
def test_a_cuda_model_loads_anywhere_and_leaves_the_cuda_generator_alone(device):
    model = make_small_model(device="cuda").learn(30)
    model.save(file := io.BytesIO())
    th.rand(3, device="cuda")
    state = th.cuda.get_rng_state()
    loaded = LessonDQN.load(file, "CartPole-v1", device=device)
    assert th.equal(th.cuda.get_rng_state(), state)
    assert loaded.device.type == ("cuda" if device == "cuda" else "cpu")
    np.testing.assert_allclose(loaded.q_values(np.ones(4)), model.q_values(np.ones(4)), atol=1e-5)
    assert loaded.learn(30, reset_num_timesteps=False)._n_updates == 20
