"""A model that trained under VecNormalize gives wrong values without its statistics, which SB3 does not save."""

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqn_lessons import LessonDQN, export_policy
from sb3_dqn_lessons.callbacks import BestModelCallback, evaluate
from sb3_dqn_lessons.exported import ExportedPolicy


def make_normalized_env(env_id="CartPole-v1", **options):
    return VecNormalize(make_vec_env(env_id, seed=0), **options)


def make_ppo(env):
    return PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1, seed=0, device="cpu")


def make_dqn(env):
    return DQN("MlpPolicy", env, buffer_size=100, seed=0, device="cpu")


def test_evaluate_rejects_a_loaded_ppo_without_its_statistics(tmp_path):
    make_ppo(env := make_normalized_env()).learn(32).save(tmp_path / "model")
    env.save(tmp_path / "statistics.pkl")
    loaded = PPO.load(tmp_path / "model", device="cpu")
    with pytest.raises(ValueError, match="statistics are missing"):
        evaluate(loaded, "CartPole-v1", 1)
    assert len(evaluate(loaded, VecNormalize.load(tmp_path / "statistics.pkl", make_vec_env("CartPole-v1")), 1)) == 1
    assert len(evaluate(loaded, make_normalized_env(norm_obs=False), 1)) == 1


@pytest.mark.parametrize("build", [make_ppo, make_dqn])
@pytest.mark.parametrize("norm_obs", [True, False])
def test_a_best_model_records_whether_it_needs_statistics(build, norm_obs, tmp_path):
    best = BestModelCallback("CartPole-v1", tmp_path, n_eval_episodes=2, n_final_episodes=0)
    model = build(make_normalized_env(norm_obs=norm_obs)).learn(32, best)
    loaded = type(model).load(tmp_path / "best_model", device="cpu")
    if norm_obs:
        with pytest.raises(ValueError, match="statistics are missing"):
            evaluate(loaded, "CartPole-v1", 1)
    else:
        assert evaluate(loaded, "CartPole-v1", 2, best.seed).mean() == best.best_score


def test_evaluate_rejects_a_stock_dqn_whose_last_observation_is_out_of_range(tmp_path):
    make_dqn(make_normalized_env("MountainCar-v0")).learn(40).save(tmp_path / "model")
    with pytest.raises(ValueError, match="statistics are missing"):
        evaluate(DQN.load(tmp_path / "model"), "MountainCar-v0", 1)


@pytest.mark.parametrize("norm_obs", [True, False])
def test_export_of_a_stock_dqn_requires_the_statistics_or_none(norm_obs, tmp_path):
    env = make_normalized_env() if norm_obs else make_vec_env("CartPole-v1")
    model = make_dqn(env).learn(40)
    model.save(tmp_path / "model")
    loaded_models = [DQN.load(tmp_path / "model", env) for env in (None, make_vec_env("CartPole-v1"))]
    for source in tmp_path / "model.zip", *loaded_models, LessonDQN.load(tmp_path / "model"):
        with pytest.raises(ValueError, match=r"--vec-normalize FILE .* --vec-normalize none"):
            export_policy(source, tmp_path / "file.json")
    if norm_obs:
        env.save(tmp_path / "statistics.pkl")
    export_policy(tmp_path / "model.zip", tmp_path / "file.json", tmp_path / "statistics.pkl" if norm_obs else "none")
    export_policy(model, tmp_path / "live.json")
    assert (tmp_path / "file.json").read_text() == (tmp_path / "live.json").read_text()


def test_export_needs_no_option_where_the_files_prove_that_there_are_no_statistics(tmp_path):
    make_dqn("FrozenLake-v1").learn(10).save(tmp_path / "discrete.zip")
    best = BestModelCallback("CartPole-v1", tmp_path / "best", n_eval_episodes=1, n_final_episodes=0)
    model = make_dqn("CartPole-v1").learn(10, best)
    (tmp_path / "zoo/CartPole-v1").mkdir(parents=True)
    model.save(tmp_path / "zoo/rl_model_10_steps.zip")
    (tmp_path / "zoo/CartPole-v1/config.yml").write_text("policy: MlpPolicy")
    (tmp_path / "zoo/CartPole-v1/args.yml").touch()
    for source, action_count in ("discrete.zip", 4), ("best", 2), ("zoo/rl_model_10_steps.zip", 2):
        export_policy(tmp_path / source, tmp_path / "policy.json")
        content = ExportedPolicy(tmp_path / "policy.json").content
        assert (content["scaling"], len(content["layers"][-1]["bias"])) == ([], action_count)


def test_rl_zoo_statistics_are_not_applied_to_an_earlier_model(tmp_path):
    make_dqn(env := make_normalized_env()).learn(10).save(tmp_path / "best_model.zip")
    (tmp_path / "CartPole-v1").mkdir()
    (tmp_path / "CartPole-v1/config.yml").write_text("normalize: true")
    env.save(tmp_path / "CartPole-v1/vecnormalize.pkl")
    with pytest.raises(ValueError, match=r"CartPole-v1.vecnormalize\.pkl exists"):
        export_policy(tmp_path, tmp_path / "policy.json")


def test_best_model_copied_alone_carries_its_statistics(tmp_path):
    best = BestModelCallback("CartPole-v1", tmp_path / "best", n_eval_episodes=1, n_final_episodes=0)
    make_dqn(env := make_normalized_env()).learn(40, best)
    export_policy((tmp_path / "best/best_model.zip").rename(tmp_path / "copy.zip"), tmp_path / "policy.json")
    assert ExportedPolicy(tmp_path / "policy.json").content["scaling"][0]["centre"] == env.obs_rms.mean.tolist()


@pytest.mark.parametrize("file", ["rl_model_40_steps.zip", "CartPole-v1.zip"])
def test_the_statistics_of_sb3s_checkpoints_and_of_rl_zoo_are_found(file, tmp_path):
    model = make_dqn(env := make_normalized_env()).learn(
        40, CheckpointCallback(40, str(tmp_path), save_vecnormalize=True)
    )
    model.save(tmp_path / "CartPole-v1.zip")
    (tmp_path / "CartPole-v1").mkdir()
    env.save(tmp_path / "CartPole-v1/vecnormalize.pkl")
    export_policy(tmp_path / file, tmp_path / "policy.json")
    raw = np.array([[0.1, -0.2, 0.03, 0.4]], np.float32)
    expected = model.q_net(th.as_tensor(env.normalize_obs(raw))).detach().numpy()
    assert ExportedPolicy(tmp_path / "policy.json").q_values(raw) == pytest.approx(expected, abs=1e-5)
