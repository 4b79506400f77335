"""The report in a browser, its tables in a spreadsheet and in LaTeX, and its logs in a running TensorBoard."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import time
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats
from study_toys import TINY, ConstantRewardEnv
from synthetic_studies import SETTINGS, make_record, write_study, write_sweep

from sb3_dqn_lessons import analyse_run, load_study, train
from sb3_dqn_lessons.experiments.studies.tensorboard_logs import write_tensorboard_logs
from sb3_dqn_lessons.pages import plot_style
from sb3_dqn_lessons.pages.figures import plot_mean_curves, plot_scores
from sb3_dqn_lessons.pages.report import write_report
from sb3_dqn_lessons.pages.tables import format_runs_csv, format_summary_latex
from sb3_dqn_lessons.pages.terminal import show_study

VARY = {"learning_rate": [1e-4, 1e-3, 1e-2], "target_update_interval": [1, 2000]}
BEST = "learning_rate=0.01, target_update_interval=2000"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    def get_scores(_, learning_rate, interval):
        mean = 20 * VARY["learning_rate"].index(learning_rate) + 10 * (interval > 1) + 10
        return [None if (mean, seed) == (10, 0) else mean + seed for seed in range(10)]

    def add_scalars(record):
        record.scalars = {"my/$entropy": [[10, 1], [50, record.seed]]} if record.variant == BEST else {}

    directory = tmp_path_factory.mktemp("logs") / "sweep"
    study = write_sweep(directory, {"full": {}}, VARY, get_scores, edit_record=add_scalars)
    write_report(study)
    return study


def test_report_fits_a_phone_in_dark_mode(sweep):
    if not (chromium := shutil.which("chromium")):
        assert not os.environ.get("REQUIRE_BROWSER")
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 390, "height": 700}, color_scheme="dark")
        page.goto((sweep.directory / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(26, 26, 26)"
        overview = page.inner_text(".note")
        assert "Varied: learning_rate and target_update_interval, in 6 variants. Budget: 10 episodes" in overview
        headline = page.locator(".answer")
        assert headline.inner_text().startswith(f"{BEST} has the highest mean score, 64.5")
        assert sum(headline.bounding_box()[key] for key in ("y", "height")) < 700
        verdicts = page.locator("td:nth-child(2):visible")
        right_edges = verdicts.evaluate_all("cells => cells.map(cell => cell.getBoundingClientRect().right)")
        assert len(right_edges) > 20
        assert max(right_edges) < 390
        descriptions = page.locator("img").evaluate_all("images => images.map(image => image.alt)")
    expected = {"Mean score over": 1, "The training curve of each": 6, "Mean training": 2, "Mean my/$entropy": 1}
    assert {start: sum(text.startswith(start) for text in descriptions) for start in expected} == expected


def test_figures_are_named_by_content_in_both_formats(sweep):
    pngs, pdfs = ({path.stem for path in sweep.directory.glob(f"figures/*.{suffix}")} for suffix in ("png", "pdf"))
    assert pngs == pdfs
    assert pngs > {"scores-by-seed", "training-return", "score-vs-learning_rate", "logged-my-entropy"}
    assert "seed-curves-of-learning_rate=0.01-target_update_interval=2000" in pngs
    pdf = (sweep.directory / "figures/scores-by-seed.pdf").read_bytes()
    assert (pdf[:5], b"/Type3" in pdf) == (b"%PDF-", False)


def test_five_seeds_of_five_tasks_get_an_interval(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sb3_dqn_lessons.pages.report._plot_task", lambda study, task: [])
    rng, bases = np.random.default_rng(0), {"full": {}, "PPO": {"algorithm": "PPO"}}
    study = write_sweep(tmp_path, bases, {"env": [*"ABCDE"]}, lambda base, _: rng.normal(10 + (base == "PPO"), 1, 5))
    iqm, low, high = study.aggregate.loc["PPO", ["iqm", "low", "high"]]
    assert low < iqm < high
    page = write_report(study).read_text()
    assert f'"answer">Across 5 tasks, the interquartile mean of the normalised scores is {iqm:.2f} for PPO' in page
    assert {path.name for path in tmp_path.glob("figures/*.pdf")} == {
        "interquartile-mean.pdf",
        "performance-profiles.pdf",
    }
    show_study(study)
    for text in page, (tmp_path / "summary.tex").read_text(), " ".join(capsys.readouterr().out.split()):
        assert f"{low:.2f} to {high:.2f}" in text
        assert "so that the lowest and highest score of any run" in text
        assert ("full (LessonDQN)" in text, "env=A" in text.partition("<details><summary>Settings")[0]) == (True, False)


def test_report_replaces_only_generated_files(tmp_path):
    def set_no_returns(record):
        record.returns = record.ends = []

    write_report(write_study(tmp_path, {"full": [1]}, set_no_returns))
    directory = tmp_path / "figures"
    shutil.copy(directory / "scores-by-seed.pdf", directory / "scores-by-seed-final.pdf")
    failed_study = write_study(tmp_path, {"full": [None]}, set_no_returns)
    write_report(failed_study)
    assert [path.name for path in directory.iterdir()] == ["scores-by-seed-final.pdf"]

    study = write_study(tmp_path, {"full": [1]}, set_no_returns)
    for path in tmp_path / "summary.tex", directory / "scores-by-seed.png":
        path.write_text("the user's")
        with pytest.raises(FileExistsError, match=path.name):
            write_report(study)
        assert path.read_text() == "the user's"
        path.unlink()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("scores", "headline"), [([], "No run has finished yet"), ([None], "Every run failed")])
def test_study_with_no_score_has_a_report(scores, headline, tmp_path, capsys):
    show_study(study := write_study(tmp_path, {"a": scores}))
    page = write_report(study).read_text()
    assert f'"answer">{headline}' in page
    assert "forget" not in page
    assert headline in capsys.readouterr().out
    assert headline in study._repr_html_()


@pytest.mark.filterwarnings("error")  # Matplotlib warns of a missing glyph, and of a layout that does not fit.
def test_figures_show_long_and_chinese_names_in_full(tmp_path):
    names = ["x" * 300 + "first", "x" * 300 + "second", "基线", "改进" * 40, "W" * 200, r"_$\bad$"]
    study = write_study(tmp_path, {name: [1, 2] for name in names})
    scores, curves = plot_scores(study, study.tasks["Toy"]), plot_mean_curves(study, names)
    for figure, texts in (scores, scores.axes[0].texts), (curves, curves.legends[0].texts):
        plot_style.encode_figure(figure, "png")
        labels = [text.get_text().replace("\n", "").replace(r"\$", "$") for text in texts]
        assert labels == [plot_style.escape_missing_glyphs(name) for name in names]
        assert all(figure.bbox.contains(*corner) for text in texts for corner in text.get_window_extent().corners())


def test_character_without_a_font_becomes_its_code_point():
    assert plot_style.format_label("é \U000eabcd") == "é <EABCD>"


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ["plain, é", "=1+1", "-2", "@a", "1e-3", "3/4", "mar-1", "TRUE", "marble"]
    text = format_runs_csv(write_study(tmp_path, {name: [-1.5] for name in names}))
    rows = list(csv.DictReader(text.encode().decode("utf-8-sig").splitlines()))
    assert [row["variant"] for row in rows] == [names[0], *(f"'{name}" for name in names[1:-1]), "marble"]
    assert ({row["score"] for row in rows}, text[0]) == ({"-1.5"}, "\ufeff")


def test_names_stay_text_in_latex(tmp_path):
    expected = {
        r"\input{x} 5%": r"\textbackslash{}input\{x\} 5\%",
        "[a]_b & #$": r"{[}a]\_b \& \#\$",
        "*<~^|>": r"{*}\textless{}\textasciitilde{}\textasciicircum{}\textbar{}\textgreater{}",
        "a--1\n\nb": "a-{}-1 b",
    }
    study = write_study(tmp_path, {name: [-1.5] for name in expected}, settings=SETTINGS | {"env": "My_Env"})
    latex = format_summary_latex(study)
    assert re.findall(r"^(.*) & \$-\$1\.50 & none", latex, re.MULTILINE) == list(expected.values())
    assert r"Scores on My\_Env" in latex


def test_results_display_in_jupyter(tmp_path):
    run = train(out=tmp_path / "run", env=ConstantRewardEnv, **TINY | {"total_episodes": 30})
    study = write_study(tmp_path / "study", {"<b>": [7.0]})
    for result, text in (run, "Score 2.00"), (analyse_run(run.out), "30 episodes"), (study, "&lt;b&gt; scores 7.00"):
        page = result._repr_html_()
        assert (text in page, "data:image/png" in page, "<b>" in page) == (True, True, False)


class TensorBoardClient:
    def __init__(self, url):
        self.url = url

    def get_json(self, route, **query):
        return json.load(build_opener(ProxyHandler({})).open(f"{self.url}/data/plugin/{route}?{urlencode(query)}"))

    def get_curve(self, run, tag):
        return [value for _, _, value in self.get_json("scalars/scalars", run=run, tag=tag)]

    def get_rows(self, *column_parameters):
        """Return the settings and the scores of each row of HPARAMS, by run."""
        request = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 999, "colParams": column_parameters}
        groups = self.get_json("hparams/session_groups", request=json.dumps(request))["sessionGroups"]
        return {
            group["name"]: (
                group["hparams"],
                [metric["value"] for metric in group["metricValues"] if metric["name"]["tag"] == "eval/score"],
            )
            for group in groups
        }


@pytest.fixture
def tensorboard(sweep):
    """Serve the sweep, a second study, and runs of DQN and PPO whose settings differ in type."""
    logs = sweep.directory.parent
    train(
        "lesson1",
        out=logs / "full",
        env=ConstantRewardEnv,
        learning_rate=lambda _: 1e-3,
        train_freq=(1, "episode"),
        **TINY,
    )
    train("lesson1", "no-replay", out=logs / "no-replay", env=ConstantRewardEnv, **TINY)
    train(
        "lesson1",
        "no-replay",
        out=logs / "no-replay",
        env=ConstantRewardEnv,
        resume=True,
        **TINY | {"total_episodes": 6},
    )
    ppo_settings = {"total_timesteps": 8, "n_steps": 8, "batch_size": 8, "n_final_episodes": 1, "use_sde": 0}
    train("plain", algorithm="PPO", out=logs / "ppo", env=ConstantRewardEnv, **ppo_settings)
    write_tensorboard_logs(write_study(logs / "retried", {"full": [None]}))
    make_record("full", 0, 10.0).write(logs / "retried")
    write_tensorboard_logs(load_study(logs / "retried"))

    command = [sys.executable, "-m", "tensorboard.main", "--logdir", logs, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen([*command, "--load_fast", "false"], stderr=subprocess.PIPE, text=True) as server:
        try:
            matches = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            client, deadline = TensorBoardClient(next(filter(None, matches))[0]), time.monotonic() + 60
            while not has_loaded(client):
                assert time.monotonic() < deadline
                time.sleep(0.2)
            yield client
        finally:
            server.kill()


def has_loaded(client):
    try:
        return (
            sum(len(scores) for _, scores in client.get_rows().values()) == 63
            and len(client.get_curve(f"sweep/tensorboard/mean/{BEST}", "mean_band/high")) == 5  # The rest are all 0.
            and len(client.get_curve("retried/tensorboard/mean/full", "mean/return")) == 10
        )
    except HTTPError, KeyError:
        return False


def test_tensorboard_shows_sorts_and_filters_every_run(tensorboard):
    rows = tensorboard.get_rows()
    assert len(rows) == 64
    keys = ["variant", "replay", "total_episodes"]
    assert [rows["full/tensorboard"][0][key] for key in keys] == ["full", True, 4]
    assert [rows["no-replay/tensorboard"][0][key] for key in keys] == ["no-replay", False, 6]
    settings, scores = rows[f"sweep/tensorboard/seeds/{BEST}/3"]
    assert (settings["learning_rate"], scores, rows["no-replay/tensorboard"][1]) == (0.01, [63], [2])
    assert rows["ppo/tensorboard"][0]["use_sde"] is False

    types = {(name, type(value)) for settings, _ in rows.values() for name, value in settings.items()}
    assert len(types) == len(columns := dict(types))
    assert tensorboard.get_rows(*({"hparam": name, "order": "ORDER_ASC"} for name in columns)).keys() == rows.keys()
    small_buffers = {"hparam": "buffer_size", "filterInterval": {"maxValue": 100}, "excludeMissingValues": True}
    assert tensorboard.get_rows(small_buffers).keys() == {"full/tensorboard", "no-replay/tensorboard"}

    retried = tensorboard.get_curve("retried/tensorboard/seeds/full/0", "seeds/full")
    assert retried == tensorboard.get_curve("retried/tensorboard/mean/full", "mean/return")
    assert retried[-1] == 5
    high = tensorboard.get_curve(f"sweep/tensorboard/mean/{BEST}", "mean_band/high")[-1]
    assert high == pytest.approx(stats.t.interval(0.95, 9, 64.5 / 2, stats.sem(np.arange(10) / 2))[1])
    assert tensorboard.get_curve(f"sweep/tensorboard/mean/{BEST}", "logged/my/$entropy")[-1] == 4.5
