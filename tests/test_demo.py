import itertools
import json
import os
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from playwright.sync_api import sync_playwright
from scipy.stats import rankdata
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from toys import make_small_model

from sb3_dqn_lessons import LessonDQN, RainbowDQN, train
from sb3_dqn_lessons.callbacks import evaluate
from sb3_dqn_lessons.pages import demo

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)("the demo's tests need Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


def make_expert(env="CartPole-v1"):
    """It pushes the way that the pole leans and spins, and values that at about 90."""
    settings = {"learning_rate": 0.0, "buffer_size": 500, "learning_starts": 0, "train_freq": 100, "seed": 0}
    greedy = {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0}
    model = DQN("MlpPolicy", env, policy_kwargs={"net_arch": []}, **settings, **greedy)
    model.q_net.q_net[0].weight.data[:] = th.tensor([[0, 0, 0, 0], [0.02, 0.1, 1, 0.5]])
    model.q_net.q_net[0].bias.data[:] = 90
    return model


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A run with a limit of 200, whose best network balances, and whose last one is untrained."""
    out = train("lesson1", out=tmp_path_factory.mktemp("run"), total_episodes=5, n_final_episodes=1).out
    make_expert(gym.make("CartPole-v1", 200)).learn(600).save(out / "best_model")
    make_small_model().save(out / "last_model")
    return out


@pytest.fixture(scope="module")
def lesson(tmp_path_factory):
    """The default page, with runs of 60 episodes."""
    out = tmp_path_factory.mktemp("lesson") / "demo.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "train", partial(train, total_episodes=60, n_final_episodes=1))
        patch.setattr(demo, "MAX_ATTEMPTS", 1)
        demo.write_demo(None, out)
    return out


@pytest.fixture
def open_page(browser, tmp_path):
    context, errors = browser.new_context(offline=True, has_touch=True), []

    def open_page(model, width=1280, height=640):
        path = model
        if not (isinstance(model, Path) and model.suffix == ".html"):
            demo.write_demo(model, path := tmp_path / "demo.html")
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": height})
        page.on("pageerror", errors.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))
        # The test advances the page's clock, and seeds its random numbers.
        page.add_init_script("""
            let next, now = 0, rngState = 1;
            Math.random = () => (rngState = (rngState * 48271) % 2147483647) / 2147483647;
            window.requestAnimationFrame = (callback) => (next = callback);
            window.advanceClock = (ms) => { for (let t = 0; t < ms; t += 20) next(now += 20); };
        """)
        page.goto(path.as_uri())
        page.evaluate("advanceClock(20)")
        return page

    yield open_page
    context.close()
    assert not errors


def evaluate_after(page, milliseconds, expression="game.steps"):
    return page.evaluate(f"advanceClock({milliseconds}), {expression}")


def test_page_matches_gymnasium_and_shows_the_greedy_action(open_page, run_directory):
    page, model, env = (
        open_page(run_directory),
        LessonDQN.load(run_directory / "best_model"),
        gym.make("CartPole-v1").unwrapped,
    )
    snapshot = """[
        game.state,
        [0, 1, 2, 3].map((i) => Number($('input' + i).textContent.replace(/^[^+]/, '-'))),
        [0, 1].map((i) => Number($('q' + i).textContent)),
        [$('action-arrow').getAttribute('transform'), $('choice').textContent, document.querySelector('.greedy').id],
        $('gap-bar').getBoundingClientRect().width,
    ]"""
    frames = page.evaluate(f"[{snapshot}, ...Array.from({{length: 199}}, () => (advanceClock(20), {snapshot}))]")
    env.reset()
    for (state, inputs, displayed, signs, gap), (next_state, *_) in itertools.pairwise(frames):
        q, env.state = model.q_values(np.array(state))[0], np.array(state)
        np.testing.assert_allclose(inputs, state, atol=6e-4)
        np.testing.assert_allclose(displayed, q, atol=0.006)
        action = [["scale(-1 1)", "Left wins.", "row0"], ["scale(1 1)", "Right wins.", "row1"]].index(signs)
        assert q[action] > q.max() - 1e-4 and gap > 5
        env.step(action)
        np.testing.assert_allclose(next_state, env.state, atol=1e-12)
    assert evaluate_after(page, 0, "$('status').textContent") == "It lasted all 200 steps."


def test_terminations_match_gymnasium(open_page):
    page, env = open_page(make_small_model()), gym.make("CartPole-v1").unwrapped
    for state in [2.39, 0, 0, 0], [-2.41, 0, 0, 0], [0, 0, 0.209, 0], [0, 0, -0.21, 0]:
        env.reset()
        env.state = np.array(state)
        assert page.evaluate(f"isTerminal(computeNextState({state}, 1))") == env.step(1)[2]


@pytest.mark.parametrize(
    ("model_class", "activation", "settings"),
    [
        (RainbowDQN, th.nn.Tanh, {"scale_inputs": True}),
        (LessonDQN, th.nn.LeakyReLU, {"layer_norm": True, "scale_rewards": True, "dueling": True}),
    ],
)
def test_every_kind_of_layer_gives_the_models_q_values(open_page, model_class, activation, settings):
    env = VecNormalize(make_vec_env("CartPole-v1"), clip_obs=3)
    model = make_small_model(
        env, model_class, learning_rate=0.01, policy_kwargs={"activation_fn": activation}, **settings
    )
    page, states = open_page(model.learn(60)), np.random.default_rng(0).normal(0, 0.3, (20, 4))
    displayed = page.evaluate(
        "(states) => states.map((state) => computeQValues(getNetwork().policy, state))", states.tolist()
    )
    np.testing.assert_allclose(displayed, model.q_values(env.normalize_obs(states)), rtol=1e-4, atol=1e-5)


def test_slow_motion_pause_step_and_nudge(open_page, run_directory):
    page = open_page(run_directory)
    page.click("#restart")
    page.check("#slow")
    assert evaluate_after(page, 1000) == 10
    page.click("#pause")
    assert evaluate_after(page, 1000) == 10
    page.click("#step")
    assert evaluate_after(page, 1000) == 11
    for _ in range(4):
        spin = evaluate_after(page, 0, "game.state[3]")
        page.click("#nudge")
        change, arrow = evaluate_after(
            page, 20, f"[game.state[3] - {spin}, $('nudge-arrow').getAttribute('transform')]"
        )
        assert (abs(change), arrow) == (pytest.approx(0.6), f"scale({np.sign(change):.0f} 1)")
        assert ("right" if change > 0 else "left") in page.inner_text("#status")
    assert evaluate_after(page, 0, "Number($('marker').getAttribute('cy'))") == pytest.approx(
        106 - 50 * np.clip(spin + change, -2, 2)
    )


def test_every_player_keeps_its_scores(open_page, run_directory):
    page = open_page(run_directory)
    evaluate_after(page, 4100)
    for choice in "[name=network][value='1']", "[value=random]":
        page.check(choice)
        evaluate_after(page, 3000)
    page.keyboard.press("Tab")
    page.locator("#left").press("Enter")
    evaluate_after(page, 20_000)
    best = dict(
        page.evaluate(
            "[...$('scores').rows].map((row) => [row.cells[0].textContent, Number(row.cells[1].textContent)])"
        )
    )
    assert best.pop("full, best") == 200
    assert best.keys() == {"You", "Random", "full, last"} and all(5 < score < 150 for score in best.values())


def test_short_taps_with_a_persons_reaction_time_balance_the_pole(open_page, run_directory):
    page = open_page(run_directory)
    page.click("[value=you]")
    assert evaluate_after(page, 500) == 0
    # Every quarter of a second, react to the state of a quarter of a second ago. No tap lasts into a step.
    page.evaluate("""() => {
        const tap = (key) => ["keydown", "keyup"].forEach((type) => dispatchEvent(new KeyboardEvent(type, { key })));
        for (let observed = game.state; !scoresByPlayer.has("You"); advanceClock(240)) {
            const tilt = observed[2] + 0.2 * observed[3];
            if (Math.abs(tilt) > 0.05 || game.waiting) tap(tilt > 0 ? "ArrowRight" : "ArrowLeft");
            observed = game.state;
        }
    }""")
    assert page.evaluate("scoresByPlayer.get('You')[0]") > 60  # Over 7 seconds; holding one key lasts 10 steps.


def test_left_and_right_push_wherever_the_focus_is(open_page, lesson):
    page, selection = open_page(lesson), "[getRadioValue('variant'), getNetworkIndex(), getRadioValue('player')]"
    page.locator("[name=variant][value='0']").press("ArrowDown")
    page.locator("#snapshot").press("ArrowLeft")
    assert evaluate_after(page, 20, selection) == ["1", 2, "network"]
    presses = [(selector, "ArrowRight", 1) for selector in ("[name=variant]:checked", "[value=you]", "#snapshot")]
    presses += [("#right", "Enter", 1), ("#left", "Space", -1), ("#restart", "ArrowLeft", -1)]
    for selector, key, direction in presses:
        page.click("#restart")
        page.locator(selector).press(key)
        before = evaluate_after(page, 0, "game.state[1]")
        result = evaluate_after(page, 120, f"[game.steps, game.state[1] - {before}, input.queue, {selection}]")
        assert result == [1, pytest.approx(0.195 * direction, abs=0.01), [], ["1", 2, "you"]]


def test_text_and_charts_match_the_controls_after_back(open_page, lesson):
    page, content = open_page(lesson), "[$('about').textContent, $('training').innerHTML, $('map').innerHTML]"
    page.check("[name=variant][value='2']")
    page.fill("#snapshot", "1")
    expected = evaluate_after(page, 20, content)
    page.goto("about:blank")
    page.go_back()
    page.wait_for_function("getNetworkIndex() === 1", polling=10)
    assert evaluate_after(page, 20, content) == expected
    assert expected[0].startswith("Episode 20 of the variant no-replay")


def test_cart_and_buttons_fit_on_a_phone_held_sideways(open_page, lesson):
    page = open_page(lesson)
    for width, height in (568, 320), (667, 331), (932, 380):  # Without the browser's toolbar.
        page.set_viewport_size({"width": width, "height": height})
        for selector in "#stage", "#left", "#right", "#status", "#restart":
            box = page.locator(selector).bounding_box()
            assert box["x"] + box["width"] <= width and box["y"] + box["height"] <= height, selector


@pytest.mark.parametrize("variant", demo.REFERENCES)
def test_references_match_the_measured_scores(variant):
    measured = json.loads((Path(__file__).parent.parent / "benchmarks/lesson1_scores.json").read_text())
    scores = np.array([measured[column][variant] for column in ("score", "last_score")])
    quartiles = map(tuple, np.percentile(scores, [25, 75], axis=1).T.round())
    seed = abs(rankdata(scores, axis=1) - 50.5).sum(axis=0).argmin()
    assert demo.REFERENCES[variant] == demo.Reference(round(scores[0].mean()), *quartiles, seed)


@pytest.mark.parametrize(
    ("scores", "expected_seed", "expected_count"),
    [([(150, 150)], 7, 1), ([(99, 150), (150, 181), (100, 180), (150, 150)], 9, 3), ([(90, 150), (195, 150)], 7, 2)],
)
def test_training_retries_until_both_scores_are_typical(scores, expected_seed, expected_count, monkeypatch):
    template, seeds = SimpleNamespace(gamma=0.99, max_episode_steps=200), []

    def make_fake_run(recipe, variant, seed, callback, progress):
        seeds.append(seed)
        callback.networks, (score, last_score) = [seed], scores[seed - 7]
        fields = {"ends": np.zeros(1), "returns": np.zeros(1), "model": template, "recipe": template}
        return SimpleNamespace(seed=seed, score=score, last_score=last_score, **fields)

    monkeypatch.setattr(demo, "train", make_fake_run)
    monkeypatch.setattr(demo, "MAX_ATTEMPTS", len(scores))
    monkeypatch.setitem(demo.REFERENCES, "full", demo.Reference(140, (100, 170), (100, 180), 7))
    agent, run = demo.train_typical_agent("full", False)
    assert (run.seed, agent.networks, len(seeds)) == (expected_seed, [expected_seed], expected_count)


def test_nothing_moves_or_overflows_on_a_narrow_phone(open_page, lesson):
    page = open_page(lesson, width=320)
    positions = """[...document.querySelectorAll("button, input, h2, table")].map((element) => {
        const box = element.getBoundingClientRect();
        return [box.x, box.y + scrollY, box.width, box.height].map(Math.round);
    })"""
    overflowing = """[document.documentElement, ...document.querySelectorAll("p[id], button, dd, td:first-child")]
        .filter((box) => box.scrollWidth > box.clientWidth || (box.id && box.scrollHeight > box.clientHeight + 1))
        .map((box) => box.textContent)"""
    start = page.evaluate(positions)

    def assert_stable_layout(milliseconds=20):
        assert evaluate_after(page, milliseconds, f"[{positions}, {overflowing}]") == [start, []]

    for choice in "[name=variant][value='2']", "[value=random]", "[value=you]":
        page.check(choice)
        assert_stable_layout()
    page.locator("#left").scroll_into_view_if_needed()
    box, touch = page.locator("#left").bounding_box(), page.context.new_cdp_session(page)
    finger = {"x": box["x"] + 20, "y": box["y"] + 20}
    touch.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [finger]})
    assert_stable_layout(400)
    assert evaluate_after(page, 0, "game.state[1]") < -0.5
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert evaluate_after(page, 0, "[input.held, input.queue]") == [None, []]
    for _ in range(6):
        assert_stable_layout(500)
    page.click("#pause")
    assert_stable_layout()


def test_slider_shows_the_snapshots_of_each_variant(open_page, lesson):
    page, seed = open_page(lesson), demo.REFERENCES["no-replay"].seed
    run = train("lesson1", "no-replay", seed, total_episodes=40, n_final_episodes=1)
    assert page.inner_text("#tricks tr:has-text('no-replay')").endswith(f"*\t{seed}")  # 60 episodes are not typical.
    assert page.locator("#variants label").all_inner_texts() == [" full", " no-target", " no-replay", " neither"]
    cursor = page.get_attribute("#returns .cursor", "d")
    page.check("[name=variant][value='2']")
    page.fill("#snapshot", "2")
    score = evaluate(run.model, gym.make("CartPole-v1", 200), 20).mean()
    about = f"Episode 40 of the variant no-replay, after {run.model.num_timesteps:,} steps. It averages {score:.1f} "
    assert page.inner_text("#about").startswith(about)
    assert page.get_attribute("#returns .cursor", "d") != cursor
    state, displayed = evaluate_after(page, 20, "[game.state, game.q]")
    np.testing.assert_allclose(displayed, run.model.q_values(np.array(state))[0], rtol=1e-4)


def test_the_value_map_spans_the_models_values(open_page):
    page = open_page(make_expert())
    assert (page.text_content("#lowest"), page.text_content("#highest")) == ("90.0", "91.2")  # 90 + 0.2 + 0.5 * 1.92


def test_it_says_when_best_and_last_are_the_same(open_page, run_directory, tmp_path):
    copy = shutil.copytree(run_directory, tmp_path / "same")
    shutil.copy(copy / "best_model.zip", copy / "last_model.zip")
    assert "Best and last network of" in open_page(copy).inner_text("#about")


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    ("env", "eval_env", "limit"),
    [
        ("CartPole-v0", "CartPole-v1", 200),
        ("CartPole-v1", None, 500),
        (partial(gym.make, "CartPole-v1", 90), "CartPole-v0", 90),
    ],
)
def test_time_limit_is_that_of_training(env, eval_env, limit, tmp_path):
    run = train("plain", env=env, eval_env=eval_env, out=tmp_path / "run", total_timesteps=40, n_final_episodes=1)
    make_expert(env() if callable(env) else env).learn(700).save(tmp_path / "stock")
    for source in run.model, run.out, run.out / "best_model.zip", run.out / "last_model.zip", tmp_path / "stock.zip":
        assert demo.load_stored_agent(source, "none").time_limit == limit
