import json
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from toys import Noise, make_small_model

from sb3_dqn_lessons import LessonDQN, RainbowDQN, make_model
from sb3_dqn_lessons.experiments import shell_commands
from sb3_dqn_lessons.experiments.export import export_policy
from sb3_dqn_lessons.experiments.files import has_signature_of
from sb3_dqn_lessons.exported import ExportedPolicy
from sb3_dqn_lessons.pages.demo import write_demo

IMAGE = spaces.Box(0, 255, (1, 36, 36), np.uint8)
DICT = spaces.Dict({"a": spaces.Discrete(3, start=1), "b": spaces.Box(-5, 5, (2, 2)), "c": spaces.Box(0, 99, (1,))})


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (spaces.Box(-3, 3, (2, 2)), {"policy_kwargs": {"net_arch": []}}),
        (
            spaces.Box(0, 9, (3,)),
            {"scale_inputs": True, "dueling": True, "policy_kwargs": {"activation_fn": th.nn.Tanh}},
        ),
        (spaces.Discrete(5, start=2), {"algorithm": RainbowDQN}),
        (spaces.MultiDiscrete([3, 4], start=[1, -2]), {"scale_inputs": "warm-up"}),
        (spaces.Box(0, 255, (5, 6, 3), np.uint8), {"scale_inputs": True}),
        (spaces.Box(0, 9, (3,)), {"layer_norm": True, "scale_rewards": True, "dueling": True}),
        (spaces.Box(-9, 9, (3,)), {"policy_kwargs": {"activation_fn": partial(th.nn.LeakyReLU, 0.3)}}),
        (DICT, {"policy": "MultiInputPolicy", "scale_inputs": True}),
        (IMAGE, {"policy_kwargs": {"net_arch": [4]}, "distributional": True}),
    ],
)
def test_an_export_gives_the_models_q_values(space, settings, tmp_path):
    model = make_small_model(Noise(space), learning_rate=0.01, **settings).learn(40)
    model.save(tmp_path / "model")
    export_policy(tmp_path / "model", tmp_path / "policy.json")
    states = batch_space(space, 9).sample()
    np.testing.assert_allclose(
        ExportedPolicy(tmp_path / "policy.json").q_values(states), model.q_values(states), rtol=1e-3, atol=1e-3
    )


def test_vec_normalize_is_included_or_the_export_is_rejected(tmp_path):
    env = VecNormalize(make_vec_env("CartPole-v1"), clip_obs=2)
    model, states = make_small_model(env).learn(40), np.random.default_rng(0).normal(size=(9, 4))
    model.save(tmp_path / "best_model")
    with pytest.raises(ValueError, match="--vec-normalize"):
        export_policy(tmp_path, tmp_path / "policy.json")
    env.save(tmp_path / "best_vecnormalize.pkl")
    export_policy(tmp_path, tmp_path / "policy.json")
    np.testing.assert_allclose(
        ExportedPolicy(tmp_path / "policy.json").q_values(states), model.q_values(env.normalize_obs(states)), atol=1e-5
    )


def test_statistics_of_some_keys_of_a_dict_reach_only_those(tmp_path):
    env = VecNormalize(make_vec_env(lambda: Noise(DICT)), norm_obs_keys=["b"], clip_obs=1)
    model, states = make_small_model(env, policy="MultiInputPolicy").learn(40), batch_space(DICT, 9).sample()
    export_policy(model, tmp_path / "policy.json")
    np.testing.assert_allclose(
        ExportedPolicy(tmp_path / "policy.json").q_values(states), model.q_values(env.normalize_obs(states)), atol=1e-4
    )


def test_statistics_that_cannot_be_exported_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="reshaped"):
        export_policy(
            make_small_model(VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2)), tmp_path / "policy.json"
        )
    with pytest.raises(ValueError, match="NormalizeObservation"):
        export_policy(
            make_small_model(gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))).learn(9),
            tmp_path / "policy.json",
        )


def test_unreadable_file_is_named_in_a_single_line_error(tmp_path):
    make_small_model().save(tmp_path / "good.zip")
    content_bytes = (tmp_path / "good.zip").read_bytes()
    files = {
        "empty": b"",
        "half": content_bytes[: len(content_bytes) // 2],
        "holed": content_bytes[:20_000] + bytes(99) + content_bytes[20_099:],
        "list": b"].",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        for arguments in (name, None), ("good.zip", tmp_path / name):
            with pytest.raises(ValueError, match=name) as error:
                export_policy(tmp_path / arguments[0], tmp_path / "policy.json", arguments[1])
            assert "\n" not in str(error.value)


def test_a_stock_model_exports_and_is_read_without_torch(tmp_path):
    model = make_small_model(
        algorithm=DQN, optimize_memory_usage=True, replay_buffer_kwargs={"handle_timeout_termination": False}
    )
    model.save(tmp_path / "model")
    export_policy(tmp_path / "model.zip", tmp_path / "policy.json")
    script = """
import sys; sys.modules["torch"] = sys.modules["numba"] = None
from sb3_dqn_lessons.exported import ExportedPolicy
print(ExportedPolicy("policy.json").q_values([1, 1, 1, 1]).tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    np.testing.assert_allclose(json.loads(printed), model.q_net(th.ones(1, 4)).detach(), atol=1e-5)


def test_other_networks_and_tasks_are_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"NatureCNN.*\.onnx"):
        export_policy(make_small_model(Noise(IMAGE), policy="CnnPolicy"), tmp_path / "policy.json")
    with pytest.raises(ValueError, match="6 inputs and 3 actions"):
        write_demo(make_small_model("Acrobot-v1"), tmp_path / "demo.html")
    with pytest.raises(FileNotFoundError, match="no model"):
        write_demo(tmp_path, tmp_path / "demo.html")
    assert not list(tmp_path.iterdir())


def test_other_algorithms_and_overridden_q_values_name_the_cause(tmp_path):
    class Shifted(LessonDQN):
        def q_values(self, *args, **kwargs):
            return super().q_values(*args, **kwargs) + 1

    ppo = PPO("MlpPolicy", "CartPole-v1", device="cpu")
    ppo.save(tmp_path / "ppo.zip")
    for source in ppo, tmp_path / "ppo.zip":
        with pytest.raises(ValueError, match=r"Only a DQN.*ActorCriticPolicy"):
            export_policy(source, tmp_path / "policy.json")
    with pytest.raises(ValueError, match="Shifted overrides q_values"):
        export_policy(make_small_model(algorithm=Shifted), tmp_path / "policy.json")


def assert_onnx_matches(path, space, get_q_values):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    for batch_size in 1, 9:
        batch = batch_space(space, batch_size).sample()
        feed = (
            {f"observations.{key}": batch[key] for key in batch} if isinstance(batch, dict) else {"observations": batch}
        )
        np.testing.assert_allclose(session.run(["q_values"], feed)[0], get_q_values(batch), rtol=1e-4, atol=1e-5)
    return session


def test_onnx_mlp_includes_every_scaling(tmp_path):
    env = VecNormalize(make_vec_env(lambda: Noise(DICT, spaces.Discrete(3, start=-1))), norm_obs_keys=["b"], clip_obs=1)
    switches = {"scale_inputs": True, "layer_norm": True, "dueling": True, "distributional": True}
    model = make_small_model(env, policy="MultiInputPolicy", learning_rate=0.01, **switches).learn(40)
    model.save(tmp_path / "best_model")
    env.save(tmp_path / "best_vecnormalize.pkl")
    export_policy(tmp_path, tmp_path / "policy.onnx")
    session = assert_onnx_matches(tmp_path / "policy.onnx", DICT, lambda x: model.q_values(env.normalize_obs(x)))
    assert session.get_modelmeta().custom_metadata_map == {"first_action": "-1", "masked": "false"}


def test_onnx_cnn_of_a_stock_dqn_is_in_evaluation_mode(tmp_path):
    class ConvDropout(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 18)
            self.layers = th.nn.Sequential(th.nn.Conv2d(1, 2, 12, 12), th.nn.BatchNorm2d(2), th.nn.Dropout())

        def forward(self, observations):
            return self.layers(observations).flatten(1)

    model = make_small_model(
        Noise(IMAGE), DQN, "CnnPolicy", policy_kwargs={"features_extractor_class": ConvDropout}
    ).learn(25)
    export_policy(model, tmp_path / "policy.onnx")
    assert model.q_net.training
    assert has_signature_of(tmp_path / "policy.onnx", "export")
    assert b"test_export.py" not in (tmp_path / "policy.onnx").read_bytes()
    assert_onnx_matches(tmp_path / "policy.onnx", IMAGE, lambda x: model.q_net.eval()(th.as_tensor(x)).detach())


def test_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(shell_commands, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"-m pip install .*(/|file:).*") as error:
        export_policy(make_small_model(), tmp_path / "policy.onnx")
    assert "[onnx]" in str(error.value)


def test_onnx_of_the_pixels_recipe(tmp_path):
    model = make_model("pixels", env=lambda: Noise(spaces.Box(0, 255, (10, 10, 3), np.uint8)), n_envs=1, buffer_size=50)
    export_policy(model, tmp_path / "policy.onnx")
    assert_onnx_matches(tmp_path / "policy.onnx", model.observation_space, model.q_values)
