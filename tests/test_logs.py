import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import ResultsWriter, load_results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from sb3_dqn_lessons.callbacks import measure_wobble
from sb3_dqn_lessons.experiments.logs import reading
from sb3_dqn_lessons.experiments.logs.analysis import analyse_run
from sb3_dqn_lessons.experiments.logs.reading import read_curve
from sb3_dqn_lessons.pages.wobble_plot import make_wobble_figure, plot_wobble

CLEAN = '#{"t_start": 100.5, "env_id": "A-v0"}\nr,l,t\r\n1234.5,10,0.25\r\n-7.0,20,1.5\r\n3.125,5,2.75\r\n'
RETURNS = [1234.5, -7, 3.125]
DIPPING = [200.0] * 100 + [120.0] * 60 + [200.0] * 100


def write_monitor(path, episodes, start=0.0, override_existing=True):
    writer = ResultsWriter(str(path), {"t_start": start}, override_existing=override_existing)
    for reward, seconds in episodes:
        writer.write_row({"r": reward, "l": 10, "t": seconds})
    writer.close()


def write_events(directory, scalars, **arguments):
    with SummaryWriter(directory, **arguments) as writer:
        for tag, points in scalars.items():
            for step, value in points:
                writer.add_scalar(tag, value, step)


def read_text(directory, text, encoding="utf-8"):
    (directory / "monitor.csv").write_bytes(text.encode(encoding))
    return read_curve(directory)


def save_as_spreadsheet(text):
    rows = [[f'"{cell.replace(chr(34), 2 * chr(34))}"' for cell in row] for row in csv.reader(text.splitlines())]
    return "".join(",".join(row + [""] * (4 - len(row))) + "\r\n" for row in [*rows, [], []])


def test_a_stock_run_reads_as_sb3_and_tensorboard_read_it(tmp_path):
    env = make_vec_env("CartPole-v1", 3, seed=0, monitor_dir=str(tmp_path / "train"))
    eval_env = make_vec_env("CartPole-v1", monitor_dir=str(tmp_path / "eval"))
    callback = EvalCallback(eval_env, eval_freq=100, n_eval_episodes=2, log_path=str(tmp_path), verbose=0)
    model = DQN("MlpPolicy", env, buffer_size=1000, learning_starts=1000, tensorboard_log=str(tmp_path / "tb"), seed=0)
    model.learn(900, callback).logger.close()
    scores = np.mean(callback.evaluations_results, axis=1).tolist()
    for path in tmp_path / "evaluations.npz", tmp_path / "tb":
        curve = read_curve(path)
        assert (curve.values.tolist(), curve.timesteps.tolist(), curve.unit) == (scores, [300, 600, 900], "evaluation")
    smoothed = EventAccumulator(str(tmp_path / "tb/DQN_1")).Reload().Scalars("rollout/ep_rew_mean")
    assert read_curve(tmp_path, "rollout/ep_rew_mean").values.tolist() == [event.value for event in smoothed]
    (tmp_path / "evaluations.npz").unlink()
    assert read_curve(tmp_path).values.tolist() == load_results(tmp_path / "train").r.tolist()


def test_environments_and_resumes_merge_in_time(tmp_path):
    write_monitor(tmp_path / "0", [(1, 1.0), (3, 9.0)], start=100)
    write_monitor(tmp_path / "1", [(2, 0.5), (4, 8.0)], start=102)
    write_monitor(tmp_path / "0", [(6, 5.0)], override_existing=False)
    write_monitor(tmp_path / "1", [(5, 0.5), (7, 6.0)], override_existing=False)
    write_monitor(tmp_path / "idle", [])
    curve = read_curve(tmp_path)
    assert (curve.values.tolist(), curve.timesteps[-1]) == ([1, 2, 3, 4, 5, 6, 7], 70)


def test_truncated_last_row_is_omitted(tmp_path):
    for length in range(CLEAN.index("3.125"), len(CLEAN)):
        curve = read_text(tmp_path, CLEAN[:length])
        assert curve.values.tolist() == (RETURNS if length > CLEAN.index("2.75") else RETURNS[:2])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + save_as_spreadsheet(CLEAN),
        CLEAN.replace(",", ";").replace(".", ","),
        "My run\n\n" + CLEAN.replace(",", "\t").replace("r\tl\tt", "R\tL\tT"),
        CLEAN.split("r,l,t\r\n")[1],
        CLEAN.replace("3.125,5,2.75", '#{"t_start": 200.5}\nr,l,t\n3.125,5,0.1'),
        ",t,l,r\n0,0.25,10,1234.5\n1,1.5,20,-7\n2,2.75,5,3.125",
    ],
    ids=["quoted and padded", "decimal commas", "title and tabs", "no header", "joined", "saved by pandas"],
)
def test_files_saved_again_give_the_same_curve(text, tmp_path):
    curve = read_text(tmp_path, text)
    assert (curve.values.tolist(), curve.timesteps.tolist()) == (RETURNS, [10, 30, 35])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-7.0", "#VALUE!"), "line 4: column r holds '#VALUE!'"),
        (CLEAN.replace("-7.0", ""), "line 4: column r is empty"),
        (CLEAN.replace(",", ";").replace(".", ",").replace("1234,5", "1.234"), "line 3: column r holds '1.234'"),
        (CLEAN.replace(",", ";").replace("3.125", "3.125.001"), "line 5"),
        (CLEAN.replace(".", ","), "decimal commas"),
        (CLEAN.replace("-7.0", "-7,0"), "decimal commas"),
        (CLEAN + "Total,35,4.5\n", "line 6"),
        ("r,l,t\n" + "".join(f"1,1,{t}\n" for t in range(9, 0, -1)), "sorted"),
        ("r,l\n1,1\n", "no column t"),
        (CLEAN.split("1234")[0], "no episode"),
        ("", "no episode"),
    ],
)
def test_corrupt_table_names_the_cause(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path, text)


def test_unreadable_paths_name_the_cause(tmp_path, monkeypatch):
    def assert_rejected(path, message):
        with pytest.raises((ValueError, OSError), match=message):
            read_curve(path)

    assert_rejected(tmp_path / "absent", "does not exist")
    assert_rejected(tmp_path, "holds no file")
    write_monitor(tmp_path / "a/0", [(1, 1)])
    write_monitor(tmp_path / "b/0", [(1, 1)])
    assert_rejected(tmp_path, "holds 2 runs")
    (tmp_path / "a/1.monitor.csv").write_text("r,l,t\n1,1,1\n")
    assert_rejected(tmp_path / "a", "t_start")
    (tmp_path / "wide.csv").write_text(CLEAN, encoding="utf-16")
    assert_rejected(tmp_path / "wide.csv", "CSV UTF-8")
    (tmp_path / "evaluations.npz").write_bytes(b"PK\x03\x04")
    assert_rejected(tmp_path, "try again")
    (tmp_path / "events.out.tfevents.1").write_text("This is no event file.")
    assert_rejected(tmp_path, "corrupt")
    monkeypatch.setattr(reading, "MAX_BYTES", 10)
    assert_rejected(tmp_path / "b", "over the limit")


def test_nan_returns_are_omitted_with_a_note(tmp_path):
    curve = read_text(tmp_path, CLEAN.replace("-7.0", "nan"))
    assert (curve.timesteps.tolist(), curve.notes) == ([10, 35], ["Omitted 1 NaN or infinite, the first at step 30."])


@pytest.mark.parametrize(("arguments", "expected"), [({}, [1, 2, 3, 5, 6]), ({"purge_step": 15}, [1, 5, 6])])
def test_resume_replaces_the_repeated_steps(arguments, expected, tmp_path):
    write_events(tmp_path, {"episode/return": [(10, 1), (20, 2), (20, 3), (30, 4)], "eval/mean_reward": [(10, 9)]})
    write_events(tmp_path, {"episode/return": [(25, 5), (35, 6)]}, **arguments)
    assert read_curve(tmp_path).values.tolist() == expected


def test_an_event_file_still_being_written(tmp_path):
    write_events(tmp_path, {"episode/return": [(10, 1), (20, 2), (5, 3), (9, 4)]})
    (file,) = tmp_path.iterdir()
    content = file.read_bytes()
    for length in range(1, 40):
        file.write_bytes(content[:-length])
        assert read_curve(file).timesteps.tolist() == [10, 20, 25]


@pytest.mark.parametrize("drop", [0, 30])
@pytest.mark.parametrize("smoothing", [20, 100, 400])
def test_moving_mean_is_tested_for_dips_only_with_its_length(smoothing, drop, tmp_path):
    count = 60 * smoothing
    returns = np.random.default_rng(0).normal(100, 30, count) - drop * (np.arange(count) >= 2 * count // 3)
    means = np.convolve(returns, np.ones(smoothing) / smoothing, "valid")[::4]
    steps = 10 * (smoothing + 4 * np.arange(len(means)))
    rows = "".join(f"{mean},10,{step}\n" for mean, step in zip(means, steps, strict=True))
    (tmp_path / "progress.csv").write_text("rollout/ep_rew_mean,rollout/ep_len_mean,time/total_timesteps\n" + rows)
    untested = analyse_run(tmp_path)
    assert (untested.report.dips, json.loads(untested.to_json())["dips_tested"]) == ([], False)
    assert "--smoothing 100" in str(untested)
    assert "No dip" not in str(untested)

    report = analyse_run(tmp_path, smoothing=smoothing).report
    assert [steps[dip.start] for dip in report.dips] == pytest.approx([20 * count / 3] if drop else [], rel=0.04)
    assert all(drop * 0.7 < dip.depth <= report.max_drawdown for dip in report.dips)


@pytest.mark.parametrize("name", ["DQN_1.csv", "DQN_1.json"])
def test_download_without_a_tag_in_its_name_requires_the_tag(name, tmp_path):
    rows = [[1.5, 10 * index, value] for index, value in enumerate(DIPPING)]
    as_csv = "Wall time,Step,Value\n" + "".join(f"{time},{step},{value}\n" for time, step, value in rows)
    (path := tmp_path / name).write_text(as_csv if name.endswith(".csv") else json.dumps(rows))
    with pytest.raises(ValueError, match="--tag rollout/ep_rew_mean"):
        analyse_run(path)
    for tag, smoothing in ("episode/return", None), ("my/reward", 1):
        assert analyse_run(path, tag=tag, smoothing=smoothing).report == measure_wobble(DIPPING)
    for tag in "rollout/ep_rew_mean", "my/reward":
        assert not analyse_run(path, tag=tag).dips_tested
    with pytest.raises(ValueError, match="smoothing=100 requires"):
        analyse_run(path, tag="rollout/ep_rew_mean", smoothing=100)
    with pytest.raises(ValueError, match="contradicts"):
        analyse_run(path.rename(tmp_path / f"run-A-tag-rollout_ep_rew_mean{path.suffix}"), tag="episode/return")


TABLES = {
    "episodes.csv": ("timestep,length,return", "{step},10,{r}"),
    "progress.csv": ("time/total_timesteps,train/loss,eval/mean_reward", "{step},0.5,\n{step},,{r}"),
    "run-A_1-tag-episode_return.csv": ("Wall time,Step,Value", "17.5,{step},{r}"),
    "wandb.csv": ('"global_step","a - _step","a - return","a - return__MIN"', '"{step}","1","{r}","0"'),
}


def write_table(directory, name, rows=((10, 1234.5), (30, -7.0), (35, 3.125)), change=lambda text: text):
    header, row = TABLES[name]
    (directory / name).write_text(change("\n".join([header, *(row.format(step=s, r=r) for s, r in rows)]) + "\n"))
    return directory / name


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(
    "change", [str, lambda text: "My run\n\n" + text.replace(",", ";").replace(".", ","), save_as_spreadsheet]
)
def test_scalar_tables_are_read_after_a_spreadsheet_saved_them(name, change, tmp_path):
    for path in write_table(tmp_path, name, change=change), tmp_path:
        curve = read_curve(path)
        assert (curve.values.tolist(), curve.timesteps.tolist()) == (RETURNS, [10, 30, 35])
        assert (curve.unit, curve.axis) == ("evaluation" if name == "progress.csv" else "episode", "Environment steps")


def test_row_of_totals_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="line 5: column Wall time holds 'Total'"):
        read_curve(
            write_table(tmp_path, "run-A_1-tag-episode_return.csv", change=lambda text: text + "Total,75,1230.625\n")
        )


def test_tag_selects_the_column_and_labels_the_axes(tmp_path):
    assert read_curve(write_table(tmp_path, "progress.csv"), "train/loss").values.tolist() == [0.5] * 3
    path = tmp_path / "two.csv"
    path.write_text("Step,a - gain $x^$,b - gain $x^$\n0,1,\n1,2,5\n2,,6\n")
    for tag, message in (None, "Choose one with --tag"), ("gain $x^$", "holds 2 runs"), ("loss", "no column loss"):
        with pytest.raises(ValueError, match=message):
            read_curve(path, tag)
    run = analyse_run(path, tag="b - gain $x^$")
    assert (run.curve.values.tolist(), run.curve.timesteps.tolist()) == ([5, 6], [1, 2])
    top, bottom = make_wobble_figure(run).axes
    assert (top.get_ylabel(), bottom.get_xlabel()) == ("gain $x^$", "Step, as logged")
    plot_wobble(run, tmp_path / "plot.png")


def test_a_monitors_extra_columns_may_hold_any_text(tmp_path):
    notes = ['a "quote', "two\nlines\nr,l,t,note\n", '\n#{"t_start": 5}', "1,5;r;\r", "\0 é", ""]
    writer = ResultsWriter(str(tmp_path), {"t_start": 1.0}, extra_keys=("note", "is_success"))
    for i, note in enumerate(notes):
        writer.write_row({"r": i / 2, "l": 3, "t": i + 0.5, "note": note, "is_success": i > 3})
    writer.close()
    assert read_curve(tmp_path).values.tolist() == [0, 0.5, 1, 1.5, 2, 2.5]
    assert read_curve(tmp_path, "is_success").values.tolist() == [0, 0, 0, 0, 1, 1]


def test_separate_runs_are_never_concatenated(tmp_path):
    write_events(tmp_path / "events", {"episode/return": [(9, 1), (20, 2), (90, 3)]})
    write_events(tmp_path / "events", {"episode/return": [(25, 7), (45, 8), (60, 9)]})
    write_monitor(tmp_path / "monitors/2", [(1, 1.0), (2, 5.0)], start=100)  # Left by a run with more environments.
    write_monitor(tmp_path / "monitors/0", [(7, 1.0), (9, 5.0)], start=200)
    write_monitor(tmp_path / "monitors/1", [(8, 2.0)], start=200.1)
    download = write_table(tmp_path, "run-A_1-tag-episode_return.csv", [(9, 1), (90, 3), (25, 7), (45, 8), (60, 9)])
    for path in tmp_path / "events", tmp_path / "monitors", download:
        curve = read_curve(path)
        assert curve.values.tolist() == [7, 8, 9]
        assert "separate runs" in curve.notes[0] or "2.monitor.csv" in curve.notes[0]


def test_study_is_rejected_with_the_path_of_a_readable_run():
    study = Path(__file__).parent / "fixtures/study_v1"
    for path in study, study / "study.json", study / "runs/neither":
        with pytest.raises(ValueError, match="a study of many runs") as error:
            read_curve(path)
        named = Path(str(error.value).rpartition("such as ")[2])
        assert read_curve(named).values.tolist() == json.loads(named.read_text())["returns"]


def test_tensorboards_json_download(tmp_path):
    (tmp_path / "run-A-tag-eval_mean_reward.json").write_text("[[1.5, 10, 3.0], [2.5, 20, 4.0]]")
    curve = read_curve(tmp_path / "run-A-tag-eval_mean_reward.json")
    assert (curve.values.tolist(), curve.timesteps.tolist(), curve.unit) == ([3, 4], [10, 20], "evaluation")


def test_text_json_and_plot(tmp_path):
    write_monitor(tmp_path, [(reward, i) for i, reward in enumerate(DIPPING)])
    run = analyse_run(tmp_path)
    assert "episode 100 (step 1,010): fell 80.0 from 200.0, recovered at episode 182 (step 1,830)" in str(run)
    found = json.loads(run.to_json())
    assert (found["version"], found["count"], found["max_drawdown"]) == (1, 260, 80)
    assert [(dip["start"], dip["depth"], dip["recovery_timestep"]) for dip in found["dips"]] == [(100, 80, 1830)]
    (band,) = make_wobble_figure(run).axes[0].collections[0].get_paths()
    assert set(band.vertices[:, 0]) == {1010, 1830}
    for window in 25, 1000:
        plot_wobble(analyse_run(tmp_path, window), tmp_path / "wobble.png")
        assert imread(tmp_path / "wobble.png").shape[:2] == (715, 1170)


def test_reading_does_not_load_torch():
    code = "import sys, sb3_dqn_lessons.experiments.logs.reading; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("names", "seconds_per_episode", "cause"),
    [(("dqn", "ppo"), 1, "not named"), (("seed1", "seed2"), 1, "not named"), (("0", "1"), 1.02, "stepped together")],
)
def test_concurrent_runs_are_merged_only_on_request(names, seconds_per_episode, cause, tmp_path):
    write_monitor(tmp_path / names[0], [(1, index) for index in range(1, 60)])
    write_monitor(tmp_path / names[1], [(2, index * seconds_per_episode) for index in range(1, 60)])
    with pytest.raises(ValueError, match=rf"{cause}.*{names[0]}\.monitor\.csv, {names[1]}\.monitor\.csv"):
        read_curve(tmp_path)
    assert set(read_curve(tmp_path / f"{names[1]}.monitor.csv").values) == {2}
    assert len(analyse_run(tmp_path, merge=True).curve.values) == 118


def test_vec_env_is_merged_despite_later_resets(tmp_path):
    env = make_vec_env("CartPole-v1", 3, seed=0, monitor_dir=tmp_path)
    for step_count in 1200, 100, 100:
        env.reset()
        for _ in range(step_count):
            env.step(np.zeros(3, int))
    assert read_curve(tmp_path).values.tolist() == load_results(tmp_path).r.tolist()
