import os
import shutil
import subprocess
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from toys import ENGINES, EachStep, Noise, get_weights, make_small_model

import sb3_dqn_lessons.agent
from sb3_dqn_lessons import LessonDQN
from sb3_dqn_lessons.agent.compiled import simd


def get_gradients(model):
    return th.cat([parameter.grad.flatten() for parameter in model.q_net.parameters()]).numpy()


def get_moments(model, key):
    return th.cat([model.policy.optimizer.state[p][key].flatten() for p in model.q_net.parameters()]).numpy()


def assert_near(lesson, reference, tolerance=2e-3):
    assert np.linalg.norm(lesson - reference) <= tolerance * np.linalg.norm(reference) + 1e-6  # float32 rounding


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(1, 100), max_size=3),
    st.sampled_from([th.nn.ReLU, th.nn.Tanh, partial(th.nn.LeakyReLU, 0.2)]),
    st.integers(1, 70),
    st.integers(1, 20),
    st.tuples(st.integers(0, 3), st.booleans(), st.integers(1, 3), st.sampled_from([th.optim.Adam, th.optim.AdamW])),
    st.sampled_from([{}, {"double": True}, {"target_network": False}, {"replay": False, "batch_size": 12}]),
    st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 150),
            "loss": st.sampled_from(["huber", "mse"]),
            "max_grad_norm": st.sampled_from([None, 0.05]),
            "tau": st.sampled_from([1.0, 0.3]),
            "n_steps": st.integers(1, 4),
            "learning_rate": st.sampled_from([1e-3, lambda left: 2e-3 * left]),
            "n_atoms": st.integers(2, 20),
            "scale_inputs": st.sampled_from([False, True, "warm-up"]),
            **dict.fromkeys(["dueling", "distributional", "layer_norm", "scale_rewards"], st.booleans()),
        }
    ),
)
def test_both_engines_compute_the_same(widths, activation, n_inputs, n_actions, kind, ablation, switches):
    space_index, normalized, n_envs, optimizer = kind
    if switches["layer_norm"]:  # Over one or two units its output is constant, and its gradient is rounding error.
        widths = [max(width, 3) for width in widths]
    models = []
    for engine in ENGINES:
        box, multi_discrete = spaces.Box(-2, 2, (n_inputs,)), spaces.MultiDiscrete([n_inputs, 3])
        parts = {"a": spaces.Discrete(4), "b": box, "c": multi_discrete, "d": spaces.MultiBinary(2)}
        space = [box, spaces.Discrete(n_inputs), multi_discrete, spaces.Dict(parts)][space_index]
        env = make_vec_env(lambda space=space: Noise(deepcopy(space), spaces.Discrete(n_actions)), n_envs)
        # A larger eps than Adam's own, or rounding error in a zero gradient would be amplified to a full step.
        network = {
            "net_arch": widths,
            "activation_fn": activation,
            "optimizer_class": optimizer,
            "optimizer_kwargs": {"eps": 1e-4, "betas": (0.8, 0.99)},
        }
        env = VecNormalize(env, norm_obs=space is box) if normalized else env
        policy = "MultiInputPolicy" if space_index == 3 else "MlpPolicy"
        model = make_small_model(
            env, policy=policy, engine=engine, policy_kwargs=network, exploration_final_eps=1, **(switches | ablation)
        )
        start = get_weights(model.q_net)
        models.append(model.learn(20 + 25 * n_envs))
    lesson, torch = models
    assert [model.active_engine for model in models] == ENGINES
    assert_near(get_gradients(lesson), get_gradients(torch))
    assert_near(get_weights(lesson.q_net) - start, get_weights(torch.q_net) - start)
    assert_near(get_weights(lesson.q_net_target), get_weights(torch.q_net_target), 1e-4)
    for key in "step", "exp_avg", "exp_avg_sq":
        assert_near(get_moments(lesson, key), get_moments(torch, key))
    batch = batch_space(space, 70).sample()
    for rows in batch, space.sample():
        expected = lesson.q_net(lesson.policy.obs_to_tensor(rows)[0]).detach()
        np.testing.assert_allclose(lesson.q_values(rows), expected, rtol=1e-4, atol=1e-3)


def test_both_engines_agree_under_prioritised_replay():
    lesson, torch = (
        make_small_model(engine=engine, prioritized=True, exploration_final_eps=1).learn(80) for engine in ENGINES
    )
    np.testing.assert_allclose(lesson.replay_buffer.priority_tree, torch.replay_buffer.priority_tree, rtol=1e-3)
    assert_near(get_weights(lesson.q_net), get_weights(torch.q_net), 1e-5)


@pytest.mark.parametrize(
    ("network", "reason"),
    [
        ({"optimizer_class": th.optim.RMSprop}, "RMSprop"),
        ({"optimizer_kwargs": {"amsgrad": True}}, "amsgrad"),
        ({"optimizer_kwargs": {"weight_decay": 0.1}}, "weight_decay"),
        ({"activation_fn": th.nn.ELU}, "ELU"),
        ({"features_extractor_class": type("Own", (FlattenExtractor,), {})}, "Own"),
    ],
)
def test_what_cannot_be_reproduced_runs_on_torch(network, reason):
    assert make_small_model(policy_kwargs=network).learn(25).active_engine == "torch"
    with pytest.raises(ValueError, match=reason):
        make_small_model(policy_kwargs=network, engine="compiled")


def make_other_parameters():
    return deepcopy(make_small_model(seed=1, engine="torch").learn(30).get_parameters())


MODIFICATIONS = {
    "set_parameters": lambda m: m.set_parameters(make_other_parameters()),
    "load_state_dict": lambda m: m.policy.load_state_dict(make_other_parameters()["policy"]),
    "load_from_vector": lambda m: m.policy.load_from_vector(get_weights(m.policy) / 2),
    "new optimiser": lambda m: setattr(m.policy, "optimizer", th.optim.Adam(m.q_net.parameters())),
    "cleared moments": lambda m: m.policy.optimizer.state.clear(),
    "new betas": lambda m: m.policy.optimizer.param_groups[0].update(betas=(0.5, 0.9)),
    "new buffer": lambda m: setattr(
        m, "replay_buffer", make_small_model(seed=1, learning_starts=99).learn(50).replay_buffer
    ),
    "weight decay": lambda m: m.policy.optimizer.param_groups[0].update(weight_decay=0.5),
    "frozen layer": lambda m: m.q_net.q_net[0].requires_grad_(False),
    "forward hook": lambda m: m.q_net.q_net[0].register_forward_hook(lambda _, __, out: 2 * out),
    "gradient hook": lambda m: m.q_net.q_net[0].weight.register_hook(lambda gradient: -gradient),
    "new activation": lambda m: m.q_net.q_net.__setitem__(1, th.nn.ELU()),
    "layer's forward": lambda m: setattr(m.q_net.q_net[1], "forward", th.sin),
    "network's forward": lambda m: setattr(m.q_net, "forward", lambda x: 2 * m.q_net.q_net(x)),
    "target's activation": lambda m: m.q_net_target.q_net.__setitem__(1, th.nn.Tanh()),
    "wrapped step": lambda m: setattr(m.policy.optimizer, "step", lambda: None),
    "policy's predict": lambda m: setattr(m.policy, "predict", lambda x, *_: (np.ones(len(x), int), None)),
}


@pytest.mark.parametrize("name", MODIFICATIONS)
def test_modification_during_training_takes_effect_immediately(name):
    def modify_model(callback):
        if callback.num_timesteps == 30:
            MODIFICATIONS[name](callback.model)

    lesson, torch = (
        make_small_model(engine=engine, exploration_final_eps=1, learning_rate=1e-3).learn(45, EachStep(modify_model))
        for engine in ("auto", "torch")
    )
    assert_near(get_weights(lesson.policy), get_weights(torch.policy), 1e-4)
    assert lesson.active_engine == ("compiled" if list(MODIFICATIONS).index(name) < 7 else "torch")


def test_temporary_forward_hook_does_not_change_the_run():
    def predict_with_hook(callback):
        with callback.model.q_net.q_net[0].register_forward_hook(lambda *_: seen.append(1)):
            callback.model.predict(np.zeros(4))

    seen = []
    np.testing.assert_array_equal(
        *(get_weights(make_small_model().learn(40, callback).q_net) for callback in (None, EachStep(predict_with_hook)))
    )
    assert len(seen) == 40


@pytest.mark.parametrize(("first", "second"), [ENGINES, ENGINES[::-1]])
def test_saved_model_resumes_under_the_other_engine(first, second, tmp_path):
    make_small_model(engine=first, exploration_final_eps=1).learn(50).save(tmp_path / "m")
    resumed = [
        LessonDQN.load(tmp_path / "m", "CartPole-v1", engine=engine).learn(50, reset_num_timesteps=False)
        for engine in (first, second)
    ]
    assert [model.active_engine for model in resumed] == [first, second]
    assert set(get_moments(resumed[1], "step")) == {60}
    assert_near(*(get_weights(model.q_net) for model in resumed), 1e-5)


def test_deep_copy_trains_independently():
    model = make_small_model().learn(40)
    before, copy = get_weights(model.q_net), deepcopy(model).learn(20, reset_num_timesteps=False)
    np.testing.assert_array_equal(get_weights(model.q_net), before)
    np.testing.assert_array_equal(
        get_weights(model.learn(20, reset_num_timesteps=False).q_net), get_weights(copy.q_net)
    )


def test_a_dead_units_moments_never_become_denormal():
    model = make_small_model(policy_kwargs={"optimizer_kwargs": {"betas": (0.9, 0.9)}}).learn(40)
    model.q_net.q_net[0].bias.data[:32] = -100

    def check(_):
        values = abs(np.concatenate([get_moments(model, "exp_avg"), get_moments(model, "exp_avg_sq")]))
        assert not ((values > 0) & (values < np.finfo(np.float32).tiny)).any()

    model.learn(1000, EachStep(check), reset_num_timesteps=False)
    assert not get_moments(model, "exp_avg_sq")[: 32 * 4].any()


def test_an_observation_outside_a_discrete_space_is_rejected():
    with pytest.raises(ValueError, match="outside"):
        make_small_model("FrozenLake-v1").predict(16)


def test_compiling_is_announced_once_shared_by_workers_and_needs_no_writable_install(tmp_path):
    package = tmp_path / "kernels"
    (package / "compiled").mkdir(parents=True)
    for name in "compiled/jit.py", "compiled/adam.py", "rules.py":
        shutil.copy(Path(sb3_dqn_lessons.agent.__file__).parent / name, package / name)
    (package / "compiled/__pycache__").touch()  # A file instead of the directory stops even root from writing there.

    def start_import(cache):
        environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
        environment |= {"XDG_CACHE_HOME": str(cache), "HOME": str(cache)}
        command = [sys.executable, "-c", "import kernels.compiled.adam"]
        return subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True)

    processes = [
        start_import(tmp_path / "cache"),
        start_import(tmp_path / "cache"),
        start_import(package / "compiled/__pycache__"),
    ]
    assert [(p.communicate()[1].count("compiling"), p.returncode) for p in processes] in (
        [(a, 0), (b, 0), (1, 0)] for a, b in ((1, 1), (1, 0), (0, 1))
    )
    assert start_import(tmp_path / "cache").communicate()[1] == ""


@pytest.mark.skipif(simd.LANES == 8, reason="the other tests already run on narrow registers")
def test_the_arithmetic_is_also_right_for_cpus_with_narrow_registers(tmp_path):
    script = """
from llvmlite import binding
binding.get_host_cpu_features = binding.FeatureMap
import test_engines, test_rules
assert test_rules.simd.LANES == 8
test_rules.test_matmul_and_transpose_match_numpy_and_stay_in_bounds()
test_engines.test_both_engines_agree_under_prioritised_replay()
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, env=environment, check=True)
