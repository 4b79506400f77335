"""Units do not matter, and input scaling ignores glitches and sentinels but keeps rare real values."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward
from scipy import stats
from toys import ENGINES, Counter, Noise, make_small_model

from sb3_dqn_lessons import LessonDQN
from sb3_dqn_lessons.agent.normalization import compute_scaling, compute_warm_up_scaling, merge_samples
from sb3_dqn_lessons.probes import OneState

STATES = np.random.default_rng(0).uniform(-1, 1, (9, 3))
SCALED = {"scale_inputs": True, "scale_rewards": True, "exploration_final_eps": 1, "learning_rate": 1e-3}
UNBOUNDED = spaces.Box(-np.inf, np.inf, (2,))
CLEAN_INPUTS = {
    "normal": lambda rng: rng.normal(3, 0.1, 1000),
    "integer": lambda rng: rng.integers(8, size=1000),
    "flag": lambda rng: rng.random(1000) < 0.1,
    "mostly_zero": lambda rng: rng.random(1000) * (rng.random(1000) < 0.05),
}
OUTLIERS = {
    "one_glitch": [999],
    "float32_limits": [-3e38, 3e38],
    "distinct_glitches": np.linspace(100, 5000, 30),
    "frequent_sentinel": [-999] * 400,
}


def fit_scaling(values, function=compute_scaling):
    return function(np.sort(np.array(values, np.float64))[None])[:, 0]


@pytest.mark.parametrize("function", [compute_scaling, compute_warm_up_scaling])
@pytest.mark.parametrize("outliers", OUTLIERS)
@pytest.mark.parametrize("kind", CLEAN_INPUTS)
def test_outliers_do_not_change_the_scaling(kind, outliers, function):
    for seed in range(5):
        clean = CLEAN_INPUTS[kind](np.random.default_rng(seed))
        scaling = fit_scaling([*clean, *OUTLIERS[outliers]], function)
        np.testing.assert_allclose(scaling, fit_scaling(clean, function))
        assert scaling[0] == pytest.approx(clean.mean())


def test_a_rare_transient_is_not_an_outlier():
    rng = np.random.default_rng(0)
    values = np.concatenate([0.7 ** np.arange(30), rng.normal(0, 1e-5, 970)])
    np.testing.assert_allclose(fit_scaling(values), [values.mean(), values.std()])


@pytest.mark.parametrize(
    ("values", "expected", "expected_warm_up"),
    [
        ([5] * 100, [5, 1], [5, 1]),
        ([0] * 99 + [2], [0.02, np.sqrt((0.02**2 + 1.98**2) / 2)], [0.02, 2]),
        ([0, 2, 4, 6] * 25, [3, np.sqrt(5)], [3, np.sqrt(5)]),
        ([0, 1, 20, 30] * 25, [12.75, np.std([0, 1, 20, 30])], [12.75, np.std([0, 1, 20, 30])]),
        ([7], [7, 1], [7, 1]),
    ],
)
def test_scaling_of_constants_flags_and_levels(values, expected, expected_warm_up):
    np.testing.assert_allclose(fit_scaling(values), expected)
    np.testing.assert_allclose(fit_scaling(values, compute_warm_up_scaling), expected_warm_up)


def test_sample_is_uniform_over_the_run_and_keeps_a_rare_flag():
    steps = np.arange(20_000, dtype=np.float32)
    inputs, sample = np.stack([steps, steps == 300, steps % 4 == 0]), np.empty((3, 0), np.float32)
    for start in range(0, 10_000, 200):
        sample = merge_samples(sample, start, inputs[:, start : start + 200], 200)
    sample = merge_samples(sample, 10_000, inputs[:, 10_000::5], 10_000)
    assert sample.shape == (3, 1000)
    assert stats.kstest(sample[0], stats.uniform(0, 20_000).cdf).pvalue > 0.01
    assert sample[1].sum() == 1
    assert sample[2].mean() == pytest.approx(0.25, abs=0.05)


def test_sample_of_many_inputs_is_bounded():
    assert merge_samples(np.empty((3000, 0)), 0, np.zeros((3000, 200)), 200).shape == (3000, 100)


@pytest.mark.parametrize(("mode", "glitch_step"), [(True, 5), (True, 100), ("warm-up", 5)])
def test_model_ignores_a_glitch(mode, glitch_step):
    def add_glitch(x):  # The flag is first set after the glitch, which until then cannot be told from a flag.
        return np.float32([np.sin(x[0]), x[0] == 15] if x[0] != glitch_step else [999, 999])

    model = make_small_model(
        TransformObservation(Counter(), add_glitch, UNBOUNDED), scale_inputs=mode, train_freq=21
    ).learn(252)
    scaled = model.q_net.q_net[0](th.tensor([[-1.0, 0], [1, 1]]))
    np.testing.assert_allclose(scaled, [[-1.4, 0], [1.4, 1.4 if mode is True else 1]], atol=0.25)


def test_resumed_model_fits_the_same_scaling():
    def make_model():
        return make_small_model(Counter(), scale_inputs=True, train_freq=200, buffer_size=300)

    make_model().learn(1200).save(file := io.BytesIO())
    resumed = LessonDQN.load(file, Counter(first=1200)).learn(400, reset_num_timesteps=False)
    scaling = resumed.q_net.q_net[0].scaling[:, 0]
    assert scaling.equal(make_model().learn(1600).q_net_target.q_net[0].scaling[:, 0])
    np.testing.assert_allclose(scaling, [799.5, np.arange(1600).std()], rtol=0.03)


def test_loaded_weights_keep_their_scaling():
    source = make_small_model(Counter(first=1000), scale_inputs=True, train_freq=200).learn(200)
    model = make_small_model(Counter(first=1000), scale_inputs=True)
    model.set_parameters(source.get_parameters())
    np.testing.assert_allclose(model.learn(21).q_net.q_net[0].scaling[:, 0], [1099.5, 57.7], atol=3)


def test_noisy_input_that_activates_is_clipped_until_it_is_frequent():
    env = TransformObservation(Counter(), lambda x: np.float32([x[0] > 215, 0]) + 1e-6 * x[1], UNBOUNDED)
    model, active = make_small_model(env, scale_inputs=True).learn(221), th.tensor([[1.0, 0]])
    assert model.q_net.q_net[0](active)[0, 0] == 10
    assert model.learn(200, reset_num_timesteps=False).q_net.q_net[0](active)[0, 0].item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("settings", [{}, {"prioritized": True, "dueling": True}])
@pytest.mark.parametrize("factor", [2**-10, 2**13])
def test_other_units_give_the_same_values_in_those_units(factor, settings, engine):
    def train(factor, offset, scale):
        env = TransformReward(Noise(spaces.Box(-1, 1, (3,))), lambda reward: factor * reward * (abs(reward) > 4.5))
        env = TransformObservation(env, lambda x: np.float32(x * scale + offset), spaces.Box(-np.inf, np.inf, (3,)))
        model = make_small_model(
            env, engine=engine, policy_kwargs={"activation_fn": th.nn.Tanh}, **SCALED, **settings
        ).learn(250)
        return model.q_values(STATES * scale + offset) / factor, model.logger.name_to_value["train/loss"] / factor**2

    (q, loss), (plain_q, plain_loss) = train(factor, [0, 50, -1e-3], [1e-7, 100, 1e-3]), train(1, 0, 1)
    np.testing.assert_allclose(q, plain_q, atol=2e-3)
    assert loss == pytest.approx(plain_loss, rel=0.02)


@pytest.mark.parametrize("reward", [1e-3, -1e4])
def test_q_values_are_in_the_environments_units(reward):
    model = make_small_model(
        OneState(reward), scale_rewards=True, gamma=0.8, learning_rate=lambda left: 0.01 * left
    ).learn(800)
    assert model.q_values(np.ones(1)).item() == pytest.approx(5 * reward, rel=0.01)


def test_new_reward_scale_changes_no_q_value():
    model = make_small_model(Counter(), scale_rewards=True, dueling=True, learning_rate=0).learn(21)
    before, unit = model.q_values([1, 1], target=True), model.q_net.q_net[-1].unit.item()
    model.learn(179, reset_num_timesteps=False)
    assert model.q_net.q_net[-1].unit.item() == pytest.approx(np.sqrt(np.mean(np.arange(1, 201) ** 2)), rel=0.1)
    assert unit == pytest.approx(np.sqrt(np.mean(np.arange(1, 22) ** 2)))
    np.testing.assert_allclose(model.q_values([1, 1], target=True), before, rtol=1e-4)


def test_input_scaling_keeps_up_with_the_data_and_survives_a_file():
    model = make_small_model(Counter(), scale_inputs=True, buffer_size=300).learn(421)
    model.save(file := io.BytesIO())
    loaded = LessonDQN.load(file, Counter(first=421)).learn(200 + 200, reset_num_timesteps=False)
    for trained, steps in (model, 421), (loaded, 821):
        for network in trained.q_net, trained.q_net_target:
            np.testing.assert_allclose(
                network.q_net[0].scaling[:, 0], [(steps - 1) / 2, np.arange(steps).std()], rtol=1e-5
            )
