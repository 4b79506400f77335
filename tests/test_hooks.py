"""A student's own td_targets, choose_actions and replay_indices."""

import importlib.util
import inspect
import io
import os
import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy import special, stats
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv
from toys import ENGINES, TAXI_ID, Corridor, Counter, EachStep, get_weights, make_small_model, record_batches

from sb3_dqn_lessons import LessonDQN
from sb3_dqn_lessons.agent import hook_validation
from sb3_dqn_lessons.probes import Script, Scripted

IDEAS = runpy.run_path(str(Path(__file__).parent.parent / "examples/own_idea.py"))


class ForwardingHooks(LessonDQN):
    def td_targets(self, batch):
        return super().td_targets(batch).astype(np.float64)

    def choose_actions(self, q, rng):
        return super().choose_actions(q, rng).tolist()

    def replay_indices(self, n_stored, size, rng):
        return super().replay_indices(n_stored, size, rng).astype(np.uint32)


@pytest.mark.parametrize(
    "switches",
    [
        {},
        {"double": True, "n_steps": 3, "dueling": True, "loss": "mse", "tau": 0.5},
        {"replay": False, "target_network": False, "train_freq": 4, "gradient_steps": 2},
        {"prioritized": True, "layer_norm": True},
        {"scale_inputs": True, "scale_rewards": True, "persistent": True, "learning_rate": lambda left: 1e-3 * left},
    ],
)
def test_hooks_callbacks_and_the_fused_update_give_equal_weights(switches):
    def train_model(algorithm, callback=None):
        model = make_small_model(
            make_vec_env("CartPole-v1", 2), algorithm, buffer_size=90, target_update_interval=50, **switches
        )
        return model.learn(500, callback)

    fused, *others = (
        train_model(LessonDQN),
        train_model(LessonDQN, EachStep(lambda _: True)),
        train_model(ForwardingHooks),
    )
    for other in others:
        assert other.active_engine == "compiled"
        np.testing.assert_array_equal(get_weights(other.policy), get_weights(fused.policy))
        np.testing.assert_array_equal(other.replay_buffer.next_observations, fused.replay_buffer.next_observations)
        for tag in "train/loss", "train/n_updates", "train/learning_rate", "rollout/exploration_rate":
            assert other.logger.name_to_value[tag] == fused.logger.name_to_value[tag]


@pytest.mark.parametrize("engine", ENGINES)
def test_extra_forward_passes_do_not_change_the_gradient(engine):
    class Curious(LessonDQN):
        def td_targets(self, batch):
            targets = super().td_targets(batch)
            self.q_values(5 * batch.observations), self.predict(batch.observations[0], deterministic=True)
            return targets

    lesson, plain = (
        get_weights(make_small_model(algorithm=cls, engine=engine).learn(50).q_net) for cls in (Curious, LessonDQN)
    )
    np.testing.assert_array_equal(lesson, plain)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_network_learns_whatever_the_hook_returns(engine):
    class Constant(LessonDQN):
        def td_targets(self, batch):
            return 3 + batch.actions

    model = make_small_model(Corridor(), Constant, engine=engine, learning_rate=0.01, exploration_final_eps=1).learn(
        300
    )
    np.testing.assert_allclose(model.q_values(0), [[3, 4]], atol=0.05)


def test_munchausens_target_against_scipy():
    model = make_small_model(algorithm=IDEAS["Munchausen"], temperature=0.5, bonus=0.8).learn(30)
    batches = record_batches(model)
    model.train(1, 8)
    (batch,) = batches
    q, next_q = (model.q_values(states, target=True) for states in (batch.observations, batch.next_observations))
    probabilities = special.softmax(next_q / 0.5, axis=1)
    soft_value = (probabilities * next_q).sum(axis=1) + 0.5 * stats.entropy(probabilities, axis=1)
    bonus = 0.8 * np.clip(0.5 * special.log_softmax(q / 0.5, axis=1)[range(8), batch.actions], -1, 0)
    np.testing.assert_allclose(model.td_targets(batch), batch.rewards + bonus + batch.discounts * soft_value, rtol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_munchausen_switch_trains_as_the_example_does(engine):
    switch, example, default = (
        get_weights(make_small_model(engine=engine, loss="mse", **settings).learn(60).q_net)
        for settings in ({"munchausen": True}, {"algorithm": IDEAS["Munchausen"]}, {})
    )
    assert np.linalg.norm(switch - example) < 0.01 * np.linalg.norm(switch - default)


def test_munchausen_targets_with_masks_double_and_a_reward_scale_against_scipy():
    settings = {"munchausen": True, "masked": True, "double": True, "scale_rewards": True, "small_output_init": True}
    model = make_small_model(TAXI_ID, engine="torch", exploration_final_eps=1, learning_rate=0.01, **settings).learn(60)
    model.q_net_target.q_net[-1].unit.fill_(2), model.q_net.q_net[-1].unit.fill_(2)
    plan = model._get_plan()
    batch, temperature = plan.replay.get_batch(np.arange(60), 1, 0.99), 2 * 0.03
    q = model.q_values(batch.observations, target=True, action_masks=batch.masks)
    next_q = model.q_values(batch.next_observations, target=True)
    policy = special.softmax(model.q_values(batch.next_observations, action_masks=batch.next_masks) / temperature, 1)
    soft_value = (policy * next_q).sum(axis=1) + temperature * stats.entropy(policy, axis=1)
    bonus = 0.9 * np.clip(temperature * special.log_softmax(q / temperature, 1)[range(60), batch.actions], -2, 0)
    for model.engine in ENGINES:
        targets = model._compute_targets(model._get_plan(), batch)[1]
        np.testing.assert_allclose(targets, batch.rewards + bonus + batch.discounts * soft_value, atol=1e-4)


def test_small_output_init_scales_every_initial_q_value():
    small, default = (make_small_model(dueling=True, small_output_init=value) for value in (True, False))
    np.testing.assert_allclose(small.q_values(np.ones(4), target=True), default.q_values(np.ones(4)) / 100, rtol=1e-4)


def test_boltzmann_acts_and_predicts_with_the_softmax():
    env = Scripted([[0, 0, 0]], [Script([0, 0], True)])
    model = make_small_model(
        env, IDEAS["Boltzmann"], temperature=0.05, gradient_steps=0, learning_starts=0, buffer_size=2000
    )
    expected = 2000 * special.softmax(model.learn(2000).q_values(np.ones(1))[0].astype(float) / 0.05)
    assert expected.max() > 1.5 * expected.min()
    for actions in model.replay_buffer.actions.ravel(), model.predict(np.ones((2000, 1)))[0]:
        assert stats.chisquare(np.bincount(actions, minlength=3), expected).pvalue > 0.001


def test_index_0_is_the_oldest_and_the_last_is_the_newest_after_the_buffer_wraps():
    env = DummyVecEnv([lambda: Counter(), lambda: Counter(first=1000)])
    model = make_small_model(env, IDEAS["NewestToo"], buffer_size=20)
    batches = record_batches(model)
    model.learn(66)
    assert [batch.rewards[-1] for batch in batches] == list(range(1011, 1034))
    model.replay_indices = lambda n_stored, size, rng: np.arange(size)
    model.train(1, 4)
    assert batches[-1].rewards.tolist() == [24, 1024, 25, 1025]


def test_target_true_reads_the_online_network_without_a_target_network():
    with_target, without = (make_small_model(target_network=kept).learn(25) for kept in (True, False))
    state = np.ones(4)
    assert (with_target.q_values(state, target=True) != with_target.q_values(state)).all()
    np.testing.assert_array_equal(without.q_values(state, target=True), without.q_values(state))


@pytest.mark.parametrize(
    ("hook", "body", "message"),
    [
        ("td_targets", lambda batch: batch.rewards[:, None], r"shape \(8,\).*\(8, 1\)"),
        ("td_targets", lambda batch: None, "returned None"),
        ("td_targets", lambda batch: batch.rewards * np.inf, "NaN or infinity"),
        ("choose_actions", lambda q, rng: q.argmax(), r"shape \(1,\)"),
        ("choose_actions", lambda q, rng: q.max(axis=1), "integers"),
        ("choose_actions", lambda q, rng: [2], "returned 2.*0 to 1"),
        ("replay_indices", lambda n, size, rng: np.full(size, n), "returned 21.*0 to 20"),
        ("replay_indices", lambda n, size, rng: np.full(size, -1), "returned -1"),
        ("replay_indices", lambda n, size, rng: np.zeros(3, int), r"shape \(8,\)"),
    ],
)
def test_a_bad_result_names_the_hook(hook, body, message):
    model = make_small_model(algorithm=type("Mine", (LessonDQN,), {hook: lambda self, *args: body(*args)}))
    before = get_weights(model.q_net)
    with pytest.raises(ValueError, match=f"{hook}.*{message}"):
        model.learn(21)
    np.testing.assert_array_equal(get_weights(model.q_net), before)


class Uniform(LessonDQN):
    def replay_indices(self, n_stored, size, rng):
        return rng.integers(n_stored, size=size)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (ForwardingHooks, {"distributional": True}, "td_targets.*distributional=False"),
        (
            ForwardingHooks,
            {"replay_buffer_class": type("Own", (ReplayBuffer,), {})},
            "replay_indices would have no effect",
        ),
        (Uniform, {"prioritized": True}, "prioritized=True would have no effect"),
        (Uniform, {"replay": False}, "replay=False would have no effect"),
    ],
)
def test_incompatible_hook_and_setting_are_rejected_on_construction(algorithm, settings, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(algorithm=algorithm, **settings)


def test_hook_assigned_during_training_takes_effect_immediately():
    def assign_hook(callback):
        if callback.num_timesteps == 30:
            callback.model.choose_actions = lambda q, rng: np.ones(len(q), int)

    actions = make_small_model(exploration_final_eps=1).learn(50, EachStep(assign_hook)).replay_buffer.actions.ravel()
    assert (actions[20:30].all(), actions[30:50].all()) == (False, True)


class Heated(LessonDQN):
    def __init__(self, *args, heat, floor=0.0, **kwargs):
        self.heat, self._coldness, self._floor = heat, 1 / heat, floor
        super().__init__(*args, **kwargs)

    def choose_actions(self, q, rng):
        return (q * self._coldness + rng.gumbel(size=q.shape)).argmax(axis=1)


def test_a_subclasss_settings_are_saved_loaded_and_changed():
    model, file = make_small_model(Counter(), Heated, heat=np.float32(4), floor=2.0).learn(28), io.BytesIO()
    model.save(file)
    model.save_replay_buffer(buffer := io.BytesIO())
    buffer.seek(0)
    loaded = Heated.load(file, Counter(first=28))
    loaded.load_replay_buffer(buffer)
    assert (loaded.heat, loaded._coldness, loaded._floor) == (4, 0.25, 2)
    np.testing.assert_array_equal(*(get_weights(m.learn(9, reset_num_timesteps=False).q_net) for m in (model, loaded)))
    changed = Heated.load(file, heat=2, floor=5)
    assert (changed.heat, changed._coldness, changed._floor) == (2, 0.5, 5)
    with pytest.warns(UserWarning, match="own choose_actions"):
        LessonDQN.load(file, Counter()).learn(1)


def test_a_debugger_can_step_through_an_update():
    script = """
import sys
from sb3_dqn_lessons import LessonDQN, RainbowDQN
seen = set()
for cls in LessonDQN, RainbowDQN:
    settings = {"learning_starts": 8, "batch_size": 4, "buffer_size": 20, "policy_kwargs": {"net_arch": [4, 4]}}
    model = cls("MlpPolicy", "CartPole-v1", **settings).learn(8)
    sys.settrace(lambda frame, *_: seen.add(frame.f_code.co_name))
    model.learn(4, reset_num_timesteps=False)
    sys.settrace(None)
expected = {"choose_actions", "replay_indices", "td_targets", "td_target", "compute_loss", "project_distributions"}
assert seen >= expected, seen
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True)


def test_dict_observations_reach_a_hook_as_q_values_takes_them():
    class Parts(gym.ObservationWrapper):
        observation_space = gym.spaces.Dict({"cell": gym.spaces.Discrete(3, start=7), "x": gym.spaces.Box(0, 2, (1,))})

        def observation(self, cell):
            return {"cell": cell + 7, "x": np.float32([cell])}

    class Copying(LessonDQN):
        def td_targets(self, batch):
            copies = {key: value.copy() for key, value in batch.next_observations.items()}
            return batch.rewards + batch.discounts * self.q_values(copies, target=True).max(axis=1)

    models = [make_small_model(Parts(Corridor()), cls, "MultiInputPolicy").learn(60) for cls in (Copying, LessonDQN)]
    assert models[0].active_engine == "compiled"
    np.testing.assert_array_equal(*(get_weights(model.q_net) for model in models))


def test_hooks_match_the_digests_of_the_compiled_code():
    """After a change to a hook, change compiled/ to match, and then its digest in hook_validation.py."""
    expected = hook_validation.COMPILED_DIGESTS
    assert {name: hook_validation.compute_digest(getattr(LessonDQN, name)) for name in expected} == expected


def test_an_edit_to_a_hook_in_the_source_takes_effect(tmp_path):
    source = Path(inspect.getfile(LessonDQN)).read_text()
    edited = source.replace("return rules.td_target(batch.rewards,", "return 7 + 0 * rules.td_target(batch.rewards,")
    (tmp_path / "dqn.py").write_text(edited)
    spec = importlib.util.spec_from_file_location(LessonDQN.__module__, tmp_path / "dqn.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    model = make_small_model(algorithm=module.LessonDQN, learning_rate=0.01, loss="mse").learn(300)
    assert model.q_values(np.zeros(4)) == pytest.approx(7, abs=0.5)
