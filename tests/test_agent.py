import inspect
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toys import ENGINES, Counter, EachStep, Noise, get_weights, make_small_model, record_batches

from sb3_dqn_lessons import DoubleDQN, LessonDQN, NaiveDQN, NoReplayDQN, NoTargetDQN, RainbowDQN
from sb3_dqn_lessons.agent.vec_env_stepper import VecEnvStepper

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
DICT = spaces.Dict({"a": spaces.Box(-1, 1, (3,)), "b": spaces.Discrete(4)})


class BatchNormExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.norm = th.nn.BatchNorm1d(4)

    def forward(self, observations):
        return self.norm(observations)


def test_defaults_are_stock_dqns():
    lesson, stock = LessonDQN("MlpPolicy", "CartPole-v1", seed=3), DQN("MlpPolicy", "CartPole-v1", seed=3)
    for name in inspect.signature(DQN).parameters.keys() & vars(stock).keys() - {"policy", "env"}:
        assert getattr(lesson, name) == getattr(stock, name), name
    np.testing.assert_array_equal(get_weights(lesson.policy), get_weights(stock.policy))


@pytest.mark.parametrize(
    ("policy", "make_env", "settings"),
    [
        *(("MlpPolicy", lambda: gym.make("CartPole-v1"), {"engine": engine}) for engine in ENGINES),
        ("MlpPolicy", lambda: Noise(spaces.Discrete(5)), {"n_steps": 3, "max_grad_norm": 0.1}),
        ("MlpPolicy", lambda: VecNormalize(make_vec_env("CartPole-v1", 3), clip_reward=0.3), {"n_steps": 4}),
        (
            "MlpPolicy",
            lambda: gym.make("CartPole-v1"),
            {"policy_kwargs": {"features_extractor_class": BatchNormExtractor}},
        ),
        ("MlpPolicy", lambda: gym.make("CartPole-v1"), {"learning_rate": lambda left: 1e-4 + 1e-3 * left}),
        ("CnnPolicy", lambda: Noise(IMAGE), {}),
        ("MultiInputPolicy", lambda: Noise(DICT), {}),
    ],
)
def test_the_same_batches_give_stock_dqns_updates(policy, make_env, settings, monkeypatch):
    env = make_env()
    lesson = make_small_model(env, policy=policy, learning_starts=999, buffer_size=90, **settings).learn(117)
    stock = make_small_model(env, DQN, policy, **{name: value for name, value in settings.items() if name != "engine"})
    stock.set_parameters(deepcopy(lesson.get_parameters()))
    stock.replay_buffer, stock._current_progress_remaining = lesson.replay_buffer, lesson._current_progress_remaining
    start, rng = get_weights(lesson.q_net), np.random.default_rng(0)
    for _ in range(5):
        indices = rng.integers(90, size=8)
        lesson.replay_indices = lambda *_, indices=indices: indices
        slots = (indices + lesson.replay_buffer.pos * lesson.n_envs) % 90
        samples = iter(np.divmod(slots, lesson.n_envs))
        monkeypatch.setattr(np.random, "randint", lambda *_, samples=samples, **__: next(samples))
        lesson.train(1, 8)
        stock.train(1, 8)
        assert lesson.logger.name_to_value["train/loss"] == pytest.approx(
            stock.logger.name_to_value["train/loss"], rel=1e-4
        )
    moved = get_weights(stock.q_net) - start
    assert np.linalg.norm(get_weights(lesson.q_net) - start - moved) < 2e-3 * np.linalg.norm(moved)
    for actual, reference in zip(lesson.q_net.buffers(), stock.q_net.buffers(), strict=True):
        th.testing.assert_close(actual, reference)


def test_named_variants_only_change_defaults():
    switches = "replay", "target_network", "double", "dueling", "prioritized", "distributional", "n_steps"
    plain = make_small_model()
    changed = {
        kind: {name for name in switches if getattr(make_small_model(algorithm=kind), name) != getattr(plain, name)}
        for kind in (NoReplayDQN, NoTargetDQN, NaiveDQN, DoubleDQN, RainbowDQN)
    }
    assert list(changed.values()) == [{"replay"}, {"target_network"}, set(switches[:2]), {"double"}, set(switches[2:])]
    assert make_small_model(algorithm=NoReplayDQN, replay=True).replay


def test_without_replay_an_update_takes_the_newest_in_order():
    model = make_small_model(Counter(), replay=False, buffer_size=30)
    batches = record_batches(model)
    model.learn(80)
    assert [batch.rewards.tolist() for batch in batches] == [list(range(t - 7, t + 1)) for t in range(21, 81)]


@pytest.mark.parametrize(
    ("n_envs", "train_freq", "gradient_steps"), [(1, 32, 4), (3, 5, 2), (4, 2, 1), (1, (1, "episode"), -1)]
)
def test_without_replay_no_transition_goes_unused(n_envs, train_freq, gradient_steps):
    env = DummyVecEnv([lambda i=i: Counter(length=20, first=1000 * i) for i in range(n_envs)])
    model = make_small_model(
        env, replay=False, train_freq=train_freq, gradient_steps=gradient_steps, learning_starts=0, buffer_size=60
    )
    batches = record_batches(model)
    model.learn(240)
    steps = range(1, model.num_timesteps // n_envs + 1)
    assert {r for batch in batches for r in batch.rewards} == {1000 * i + t for i in range(n_envs) for t in steps}


@pytest.mark.parametrize("engine", ENGINES)
def test_target_network_is_never_read_when_disabled(engine):
    def fill_target_with_nan(callback):
        for parameter in callback.model.q_net_target.parameters():
            parameter.data.fill_(np.nan)

    settings = {"target_network": False, "engine": engine, "train_freq": 4, "gradient_steps": 3}
    np.testing.assert_array_equal(
        *(
            get_weights(make_small_model(**settings).learn(60, cb).q_net)
            for cb in (None, EachStep(fill_target_with_nan))
        )
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_target_update_follows_the_gradient_update_of_its_step(engine):
    same = []
    recorder = EachStep(
        lambda cb: same.append((get_weights(cb.model.q_net) == get_weights(cb.model.q_net_target)).all())
    )
    make_small_model(engine=engine).learn(62, recorder)
    assert [done for done in range(21, 62) if same[done]] == [30, 45, 60]


def test_extra_forward_pass_of_double_dqn_preserves_batch_statistics():
    model = make_small_model(double=True, policy_kwargs={"features_extractor_class": BatchNormExtractor}).learn(30)
    assert model.q_net.features_extractor.norm.num_batches_tracked == model._n_updates == 10


@pytest.mark.parametrize("terminates", [True, False])
def test_n_steps_stop_at_an_episodes_end_a_reset_and_the_write_position(terminates):
    model = make_small_model(
        Counter(length=5, terminates=terminates), n_steps=3, gamma=0.5, learning_starts=999, buffer_size=8
    )
    model.learn(7).learn(3)  # an end after step 5, a forced reset after 7; the buffer now holds steps 3 to 10
    model.replay_indices, batches = lambda n_stored, size, rng: np.arange(size), record_batches(model)
    model.train(1, 8)
    (batch,) = batches
    assert (batch.terminated.tolist(), batch.truncated.tolist()) == (
        [terminates] * 3 + [0] * 5,
        [not terminates] * 3 + [1, 1, 0, 0, 0],
    )
    assert batch.rewards.tolist() == [3 + 4 / 2 + 5 / 4, 4 + 5 / 2, 5, 6 + 7 / 2, 7, 8 + 9 / 2 + 10 / 4, 9 + 10 / 2, 10]
    at_the_end = [0, 0, 0] if terminates else [1 / 8, 1 / 4, 1 / 2]
    assert batch.discounts.tolist() == [*at_the_end, 1 / 4, 1 / 2, 1 / 8, 1 / 4, 1 / 2]
    assert batch.next_observations[:, 0].tolist() == [5, 5, 5, 7, 7, 10, 10, 10]


def record_epsilons(model, *budgets, **options):
    seen = []
    for budget in budgets:
        model.learn(budget, EachStep(lambda cb: seen.append(cb.model.exploration_rate)), **options)
    return seen


@pytest.mark.parametrize("reset", [True, False])
def test_epsilon_in_steps_is_independent_of_the_number_of_learn_calls(reset):
    seen = record_epsilons(make_small_model(exploration_steps=50), *[8] * 10, reset_num_timesteps=reset)
    np.testing.assert_allclose(seen, np.maximum(0.05, 1 - 0.95 * np.arange(80) / 50))


def test_epsilon_in_episodes_changes_exactly_when_an_episode_starts():
    seen = record_epsilons(make_small_model(Counter(length=5), exploration_episodes=4, exploration_final_eps=0.2), 30)
    np.testing.assert_allclose(seen, np.repeat([1, 0.8, 0.6, 0.4, 0.2, 0.2], 5))


def test_a_fractional_schedule_is_stock_dqns_and_does_not_jump_back():
    lesson = record_epsilons(make_small_model(exploration_fraction=0.5), 40, 400, reset_num_timesteps=False)
    assert lesson[1:40] == pytest.approx(
        record_epsilons(make_small_model(algorithm=DQN, exploration_fraction=0.5), 40)[1:]
    )
    assert set(lesson[40:]) == {0.05}


def test_a_fraction_of_0_goes_straight_to_the_final_epsilon():
    assert set(record_epsilons(make_small_model(exploration_fraction=0), 5)) == {0.05}


def test_exploration_is_independent_per_env():
    env = make_vec_env(lambda: Noise(spaces.Discrete(1), spaces.Discrete(4)), 2)
    model = make_small_model(
        env,
        exploration_steps=1,
        exploration_initial_eps=0.4,
        exploration_final_eps=0.4,
        learning_starts=9999,
        buffer_size=6000,
    )
    model.learn(6000)
    actions = model.replay_buffer.actions[:, :, 0]
    is_exploratory = actions != model.predict(0, deterministic=True)[0]
    assert is_exploratory.mean() == pytest.approx(0.3, abs=0.02)
    assert is_exploratory.all(axis=1).mean() == pytest.approx(0.09, abs=0.02)
    np.testing.assert_allclose(sorted(np.bincount(actions.ravel()) / 6000), [0.1, 0.1, 0.1, 0.7], atol=0.02)


@pytest.mark.parametrize("settings", [{}, {"replay_buffer_class": type("Own", (ReplayBuffer,), {})}])
def test_callback_that_uses_global_generators_does_not_change_the_run(settings):
    def consume_global_randomness(callback):
        np.random.seed()
        callback.model.predict(np.zeros(4))
        callback.model.action_space.sample()

    runs = [
        get_weights(make_small_model(**settings).learn(100, callback).q_net)
        for callback in (None, EachStep(consume_global_randomness))
    ]
    np.testing.assert_array_equal(*runs)


def test_neighbouring_seeds_share_no_start_state():
    starts = np.concatenate(
        [make_small_model(make_vec_env("CartPole-v1", 4), seed=seed).env.reset() for seed in (0, 1)]
    )
    assert len(np.unique(starts, axis=0)) == 8


def test_seeding_afterwards_gives_the_same_start_states():
    model = make_small_model(seed=None)
    model.set_random_seed(5)
    np.testing.assert_array_equal(model.env.reset(), make_small_model(seed=5).env.reset())


@pytest.mark.parametrize("by_exception", [False, True])
def test_resuming_after_a_stop_stores_no_false_transition(by_exception):
    def stop_training(callback):
        if callback.num_timesteps == 10 and by_exception:
            raise KeyboardInterrupt
        return callback.num_timesteps != 10

    model = make_small_model(Counter())
    try:
        model.learn(50, EachStep(stop_training))
    except KeyboardInterrupt:
        assert by_exception
    buffer = model.learn(10, reset_num_timesteps=False).replay_buffer
    assert buffer.pos == 20 - by_exception
    np.testing.assert_array_equal((buffer.next_observations - buffer.observations)[: buffer.pos], 1)


def test_callbacks_see_stock_dqns_events_and_locals():
    class Events(CallbackList):
        def __getattribute__(self, name):
            if name in ("on_training_start", "on_rollout_start", "on_step", "on_rollout_end", "on_training_end"):
                self.seen.append((name, self.model.num_timesteps, self.model._n_updates, self.model.replay_buffer.pos))
            return super().__getattribute__(name)

    lesson, stock = Events([]), Events([])
    for algorithm, events in (LessonDQN, lesson), (DQN, stock):
        events.seen = []
        make_small_model(Counter(), algorithm, train_freq=3).learn(40, events)
    assert lesson.seen == stock.seen
    assert stock.locals.keys() - {"idx", "done"} <= lesson.locals.keys()


def test_stepper_matches_dummy_vec_env():
    lesson, stock = (make_vec_env("FrozenLake-v1", 3, seed=0, env_kwargs={"max_episode_steps": 4}) for _ in range(2))
    assert (lesson.reset() == stock.reset()).all()
    for actions in np.random.default_rng(0).integers(4, size=(60, 3)):
        results = VecEnvStepper(lesson, masked=False).step(actions), stock.step(actions)
        for info in results[0][3] + results[1][3]:
            info.get("episode", {}).pop("t", None)
        np.testing.assert_equal(*results)


@pytest.mark.parametrize("engine", ENGINES)
def test_discrete_spaces_need_not_start_at_0(engine):
    runs = [
        make_small_model(Noise(spaces.Discrete(4, start=start), spaces.Discrete(3, start=-start)), engine=engine).learn(
            60
        )
        for start in (0, 5)
    ]
    np.testing.assert_array_equal(runs[0].q_values(np.arange(4)), runs[1].q_values(np.arange(5, 9)))
    assert runs[1].predict(6, deterministic=True)[0] == runs[0].predict(1, deterministic=True)[0] - 5
    assert set(runs[1].predict(np.full(999, 6))[0]) == {-5, -4, -3}


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 1, (2, 3), np.float64),
        spaces.Discrete(5),
        spaces.MultiBinary(4),
        spaces.MultiDiscrete([2, 3]),
        IMAGE,
        DICT,
    ],
)
def test_predict_and_q_values_take_what_stock_takes(space):
    model = make_small_model(
        Noise(space), policy="MultiInputPolicy" if space is DICT else "MlpPolicy", n_steps=2
    ).learn(25)
    for observation in space.sample(), model.env.reset():
        lesson, stock = model.predict(observation, deterministic=True)[0], model.policy.predict(observation)[0]
        assert (type(lesson), lesson.shape, lesson.dtype, lesson) == (type(stock), stock.shape, stock.dtype, stock)
        expected = model.q_net(model.policy.obs_to_tensor(observation)[0]).detach()
        np.testing.assert_allclose(model.q_values(observation), expected, atol=1e-5)


def test_he_initialisation():
    layer = make_small_model(he_init=True, policy_kwargs={"net_arch": [200, 300]}).q_net_target.q_net[2]
    assert layer.weight.std().item() == pytest.approx((2 / 200) ** 0.5, rel=0.02)
    assert not layer.bias.any()


def test_her_and_memory_optimized_buffers_train():
    her = make_small_model(
        BitFlippingEnv(3, max_steps=3), policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer
    )
    memory_optimized = make_small_model(
        optimize_memory_usage=True, replay_buffer_kwargs={"handle_timeout_termination": False}, scale_inputs=True
    )
    assert [model.learn(40)._n_updates for model in (her, memory_optimized)] == [20, 20]


def test_argument_dicts_are_not_modified():
    policy_kwargs = {}
    make_small_model(
        n_steps=3,
        replay_buffer_kwargs=(buffer_kwargs := {"handle_timeout_termination": True}),
        policy_kwargs=policy_kwargs,
    )
    assert (buffer_kwargs, policy_kwargs) == ({"handle_timeout_termination": True}, {})


class FourValueStep(Counter):
    def step(self, action):
        return np.zeros(2, np.float32), 0.0, False, {}


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {}, "SAC"),
        (Noise(spaces.Discrete(2), spaces.MultiDiscrete([2, 2])), {}, "PPO"),
        (gym.make_vec("CartPole-v1", 2), {}, "make_vec_env"),
        (FourValueStep(), {}, "4 values"),
        ("Blackjack-v1", {}, "FlattenObservation"),
        (Counter(), {"double": True, "target_network": False}, "double=False"),
        (Counter(), {"prioritized": True, "replay": False}, "replay=True"),
        (Counter(), {"replay": False, "train_freq": 9}, "never be used"),
        (Counter(), {"replay": False, "buffer_size": 4}, "Raise it to 8"),
        (Counter(), {"exploration_steps": 5, "exploration_episodes": 5}, "not both"),
        (Counter(), {"n_steps": 2, "replay_buffer_class": type("Custom", (ReplayBuffer,), {})}, "no effect"),
        (Counter(), {"scale_inputs": True, "learning_starts": 0}, "20 or more"),
        (Counter(), {"loss": "hubber"}, "mean 'huber'"),
        (Counter(), {"dubble": True}, "mean 'double'"),
        (Counter(), {"replay": "no"}, "True or False"),
        (Counter(), {"gamma": 1.5}, "from 0 to 1"),
        (Counter(), {"distributional": True, "gamma": 1}, "support="),
        (Counter(), {"support": (3, 1)}, "lowest return"),
    ],
)
def test_invalid_input_names_the_fix(env, settings, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(env, **settings).learn(5)


class InjectedValue(Counter):
    def __init__(self, output, value, fault_step):
        super().__init__()
        self.output, self.value, self.fault_step = output, value, fault_step

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.total == self.fault_step and self.output == "observation":
            observation[0] = self.value
        elif self.total == self.fault_step:
            reward = self.value
        return observation, reward, *rest


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("fault_step", "normalized"), [(30, False), (35, False), (30, True)])  # 35 ends an episode
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("output", ["reward", "observation"])
def test_non_finite_value_from_the_environment_stops_training(output, value, fault_step, normalized):
    env = DummyVecEnv([lambda: InjectedValue(output, value, fault_step)])
    model = make_small_model(VecNormalize(env) if normalized else env)
    with pytest.raises(FloatingPointError, match=f"{output} at step {fault_step}"):
        model.learn(60)
    assert np.isfinite(get_weights(model.policy)).all()
    assert model.replay_buffer.pos == fault_step - 1


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("settings", [{}, {"policy_kwargs": {"activation_fn": th.nn.Tanh}}, {"distributional": True}])
def test_a_nan_loss_stops_training_before_the_update(engine, settings):
    model = make_small_model(engine=engine, **settings).learn(25)
    next(model.q_net_target.parameters()).data[0, 0] = np.nan
    before = get_weights(model.q_net)
    with pytest.raises(FloatingPointError, match="step 26"):
        model.learn(5, reset_num_timesteps=False)
    np.testing.assert_array_equal(get_weights(model.q_net), before)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_overflowing_gradient_stops_training_before_the_update(engine):
    model = make_small_model(InjectedValue("reward", 1e30, 21), engine=engine, loss="mse", replay=False)
    before = get_weights(model.q_net)
    with pytest.raises(FloatingPointError, match="step 21"):
        model.learn(25)
    np.testing.assert_array_equal(get_weights(model.q_net), before)
