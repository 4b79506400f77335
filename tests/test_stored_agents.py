"""The evaluate and record commands."""

import base64
import io
import json
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image, ImageColor, ImageSequence
from sb3_contrib import QRDQN, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from toys import make_small_model

from sb3_dqn_lessons import LessonDQN, record_video, train
from sb3_dqn_lessons.callbacks import evaluate
from sb3_dqn_lessons.experiments import video as video_module
from sb3_dqn_lessons.experiments.evaluation import AgentScore, EpisodeResult

SMALL = {"total_timesteps": 60, "learning_starts": 20, "buffer_size": 100, "net_arch": [8], "n_eval_episodes": 1}
SMALL |= {"n_final_episodes": 1, "score_episodes": 1}


class Fader(gym.Env):
    """Four steps that each pay the action's number. The picture's grey level is 50 times the step."""

    observation_space, action_space = spaces.Box(0, 4, (1,)), spaces.Discrete(3)

    def __init__(self, render_mode=None):
        self.render_mode, self.metadata = render_mode, {"render_modes": ["rgb_array"], "render_fps": 10}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        return np.full(1, self.step_count, np.float32), float(action), self.step_count == 4, False, {}

    def render(self):
        return np.full((3, 7, 3), 50 * self.step_count, np.uint8)

    def action_masks(self):
        return np.arange(3) == self.step_count % 3


def make_stacked_env():
    return VecNormalize(VecFrameStack(make_vec_env("CartPole-v1"), 2))


def make_normalizing_env():
    return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))


def get_returns(output):
    return [episode["return"] for episode in json.loads(output)["episodes"]]


@pytest.mark.parametrize("env", ["CartPole-v1", make_stacked_env, make_normalizing_env])
def test_evaluate_reproduces_the_scores_of_a_run(env, cli):
    run = train("plain", env=env, out="run", eval_freq=10, learning_rate=0.03, **SMALL | {"n_final_episodes": 4})
    setup = json.loads((run.out / "best_model.json").read_text())["setup"]
    seed = setup["seed"] + setup["n_eval_episodes"]
    assert run.best_score != run.last_score
    for option, expected in ("", run.best_score), ("--last", run.last_score):
        assert np.mean(get_returns(cli(f"evaluate run {option} --episodes 4 --seed {seed} --json"))) == expected


@pytest.mark.parametrize("algorithm", [DQN, A2C, SAC, QRDQN, RecurrentPPO])
def test_evaluate_infers_the_algorithm_of_a_model_file(algorithm, cli):
    env_id = "Pendulum-v1" if algorithm is SAC else "CartPole-v1"
    policy = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
    model = algorithm(policy, env_id, policy_kwargs={"net_arch": [4]}, seed=0, device="cpu")
    model.save("model")
    output = cli(f"evaluate model.zip --env {env_id} --episodes 2 --seed 5 --set max_episode_steps=30 --json")
    expected = evaluate(model, gym.make(env_id, max_episode_steps=30), 2, 5)
    assert get_returns(output) == pytest.approx(expected.tolist())
    assert "Pass --env" in cli("evaluate model.zip")


def test_evaluate_applies_masks_and_the_class_of_a_run(cli):
    class Stubborn(LessonDQN):
        def predict(self, observation, *args, **kwargs):
            return np.full(len(observation), 2), None

    train("plain", env=Fader, out="stubborn", algorithm=Stubborn, **SMALL)
    MaskablePPO("MlpPolicy", Fader(), device="cpu").save("masked")
    assert get_returns(cli("evaluate stubborn --episodes 1 --json")) == [8]
    Path("stubborn/run_objects.pkl").unlink()
    assert "Pass --algorithm" in cli(f"evaluate stubborn --env {__name__}:Fader")
    output = cli(f"evaluate masked.zip --env {__name__}:Fader --episodes 1 --json")
    assert json.loads(output)["episodes"] == [{"seed": 0, "return": 0 + 1 + 2 + 0, "length": 4}]


def test_evaluate_rejects_statistics_that_it_cannot_attribute(cli):
    model = make_small_model(env := VecNormalize(make_vec_env("CartPole-v1")), DQN).learn(30)
    model.save("model")
    env.save("vec_normalize.pkl")
    command = "evaluate model.zip --env CartPole-v1 --episodes 3 --json"
    assert "vec_normalize.pkl exists" in cli(command)
    expected = evaluate(model, "CartPole-v1", 3).tolist()
    assert get_returns(cli(f"{command} --vec-normalize vec_normalize.pkl")) == expected


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        (
            range(1, 12),
            "Mean return 6 (95% interval 3.7719 to 8.2281)",
        ),  # 6 +- t(10) = 2.2281, with a standard error of 1
        ([1, 2], "Mean return 1.5 (too few episodes"),
        ([500] * 3, "Mean return 500 (the same in every episode)"),
    ],
)
def test_score_summary(returns, expected):
    assert expected in str(AgentScore([EpisodeResult(seed, value, 1) for seed, value in enumerate(returns)]))


def test_gif_and_mp4_show_every_state(cli, tmp_path):
    run = train("plain", env=Fader, out="run", masked=True, **SMALL)
    assert [frame.action for frame in run.record().frames[:4]] == [0, 1, 2, 0]
    for _ in range(2):  # The second replaces the first.
        assert "Seed 1: return 3 in 4 steps" in cli("record run --episodes 2")
        cli("record run --episodes 2 --out agent.mp4")
    with Image.open("agent.gif") as gif, av.open("agent.mp4") as mp4:
        assert (gif.info["duration"], mp4.streams.video[0].average_rate) == (100, 10)
        gif_frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(gif)]
        mp4_frames = [frame.to_image() for frame in mp4.decode(video=0)]
    for frames in gif_frames, mp4_frames:
        assert [frame.getpixel((9, 9))[0] for frame in frames] == pytest.approx([0, 50, 100, 150, 200] * 2, abs=4)

    Image.new("P", (1, 1)).save("foreign.gif")
    assert "this package did not write it" in cli("record run --out foreign.gif")
    assert "must end in .gif or .mp4" in cli("record run --out run/best_model.zip")


@pytest.mark.parametrize("algorithm", [DQN, LessonDQN])
def test_panel_shows_the_q_values_and_the_chosen_action(algorithm):
    model = make_small_model(Fader(), algorithm, policy_kwargs={"net_arch": []})
    model.q_net.q_net[0].weight.data.zero_()
    model.q_net.q_net[0].bias.data[:] = model.q_net.q_net[0].bias.new_tensor([1, 4, 2])
    video = record_video(model, Fader("rgb_array"))
    assert video.frames[0].q_values.tolist() == [1, 4, 2]

    pixels = np.array(next(video.render_images()))
    rows = pixels[video_module.HEADER_HEIGHT + video_module.ROW_HEIGHT // 2 :: video_module.ROW_HEIGHT]
    colours = [video_module.BAR, video_module.CHOSEN_BAR, video_module.BAR]
    widths = [(row == ImageColor.getrgb(colour)).all(axis=1).sum() for row, colour in zip(rows, colours, strict=False)]
    assert [4 * width / widths[1] for width in widths] == pytest.approx([1, 4, 2], abs=0.1)


def test_other_algorithms_get_the_picture_alone_in_a_notebook():
    video = record_video(A2C("MlpPolicy", "CartPole-v1", device="cpu"), "CartPole-v1", max_steps=2)
    gif = Image.open(io.BytesIO(base64.b64decode(video._repr_html_().split("base64,")[1].rstrip('">'))))
    assert (gif.size, gif.n_frames) == ((600, 400), 3)


def test_environment_that_does_not_render_names_the_cause():
    model, env = make_small_model(Fader()), Fader("rgb_array")
    with pytest.raises(ValueError, match="requires render_mode='rgb_array'"):
        record_video(model, Fader())
    env.render = lambda: None
    with pytest.raises(ValueError, match=r"render\(\) must return an image"):
        record_video(model, env)
