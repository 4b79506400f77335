"""Only generated files are replaced, and an external error is never stored as a run's result."""

import os
import signal

import pytest
from study_toys import QUIET, TINY, ConstantRewardEnv, read_files
from synthetic_studies import write_study
from toys import EachStep

from sb3_dqn_lessons import analyse_run, export_policy, load_study, plot_wobble, run_study, train
from sb3_dqn_lessons.experiments.runs.directory import back_up_run
from sb3_dqn_lessons.pages.demo import write_demo
from sb3_dqn_lessons.pages.report import write_report


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("mine")
    return read_files(directory)


@pytest.mark.parametrize("name", ["best_model.zip", "last_model.zip", "episodes.csv", "run.json", "study.json"])
@pytest.mark.parametrize("mode", ["overwrite", "resume"])
def test_a_run_never_replaces_a_foreign_file(name, mode, tmp_path):
    before = create_files(tmp_path, name)
    with pytest.raises(
        (FileExistsError, ValueError), match=r"not written by a run|from another program|contains a study"
    ):
        train(env=ConstantRewardEnv, out=tmp_path, **{mode: True}, **TINY)
    assert read_files(tmp_path) == before


def test_overwriting_removes_the_run_and_temporary_files_and_nothing_else(tmp_path):
    mine = create_files(tmp_path, "tensorboard/PPO_1/events.out.tfevents.1", "notes.txt", ".notes.tmp")
    train(env=ConstantRewardEnv, out=tmp_path, **TINY)
    first = read_files(tmp_path).keys() - mine.keys()
    create_files(tmp_path, ".checkpoint.npz.0123abcd.tmp")
    assert train(env=lambda: ConstantRewardEnv(-5), out=tmp_path, overwrite=True, **TINY).best_score == -10
    assert read_files(tmp_path).items() >= mine.items()
    assert len(read_files(tmp_path)) == len(first) + len(mine)


@pytest.mark.parametrize(
    "fault",
    [
        {"eval_env": "Acrobot-v1"},
        {"env": lambda: ConstantRewardEnv("a reward that is no number")},
        {"callback": lambda: 3},
    ],
)
def test_nothing_is_removed_before_the_new_run_is_known_to_start(fault, tmp_path):
    train(env=ConstantRewardEnv, out=tmp_path, **TINY)
    before = read_files(tmp_path)
    for out in tmp_path, tmp_path / "new":
        with pytest.raises(ValueError):
            train(out=out, overwrite=True, **{"env": ConstantRewardEnv} | fault, **TINY)
    (tmp_path / "new/.best_model.lock").unlink(missing_ok=True)
    assert read_files(tmp_path) == before


def test_backup_left_by_a_killed_process_is_restored(tmp_path):
    train(env=ConstantRewardEnv, out=tmp_path, **TINY)
    back_up_run(tmp_path)
    assert not (tmp_path / "run.json").exists()
    assert (
        train(env=ConstantRewardEnv, out=tmp_path, resume=True, **TINY | {"total_episodes": 1}).returns.tolist()
        == [2] * 4
    )


@pytest.mark.parametrize("corrupt", [lambda content: content[: len(content) // 2], lambda _: b"", lambda _: b"<html>"])
def test_corrupt_checkpoint_is_rejected_and_kept(corrupt, tmp_path):
    train(env=ConstantRewardEnv, out=tmp_path, **TINY)
    (tmp_path / "checkpoint.npz").write_bytes(corrupt((tmp_path / "checkpoint.npz").read_bytes()))
    before = read_files(tmp_path)
    with pytest.raises(ValueError, match=r"\A.*checkpoint.npz is corrupt.*\Z"):
        train(env=ConstantRewardEnv, out=tmp_path, resume=True, **TINY)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("name", ["report.html", "runs.csv", "figures"])
def test_a_report_never_replaces_a_foreign_file(name, tmp_path):
    before = create_files(tmp_path, name)
    with pytest.raises(FileExistsError, match=name):
        run_study(out=tmp_path, env=ConstantRewardEnv, **TINY)
    assert read_files(tmp_path) == before
    with pytest.raises(FileExistsError, match=name):
        write_report(write_study(tmp_path, {"full": [1]}))
    assert read_files(tmp_path).items() >= before.items()


def test_no_output_overwrites_a_record_or_a_foreign_file(tmp_path):
    run = train(out=tmp_path / "run", **TINY)
    create_files(
        tmp_path / "study", "figures/mine.png", "tensorboard/mean/notes.txt", "tensorboard/mean/a/events.out.tfevents.1"
    )
    mine = create_files(tmp_path, "config.json", "index.html", "photo.png")
    for _ in range(2):  # each replaces its own earlier output
        write_report(write_study(tmp_path / "study", {"full": [1]}))
        writers = {
            ".json": lambda out: export_policy(run.model, out),
            ".html": lambda out: write_demo(run.model, out),
            ".png": lambda out: plot_wobble(analyse_run(run.out), out),
        }
        for suffix, write in writers.items():
            write(tmp_path / f"run/output{suffix}")
    before = read_files(tmp_path)
    records = "run/run.json run/best_model.json study/study.json study/runs/full/seed-7.json study/report.html"
    for name in *records.split(), "study/figures/seeds.png", "config.json", "index.html", "photo.png":
        with pytest.raises(FileExistsError):
            writers[(tmp_path / name).suffix](tmp_path / name)
    with pytest.raises(FileExistsError, match="single run"):
        run_study(out=tmp_path / "run", **QUIET, **TINY)
    assert read_files(tmp_path) == before
    assert before.items() >= mine.items()


def send_signal_at(step, number, error_type):
    """Return a callback that sends a signal, and converts or suppresses its exception as compiled code may."""

    def send_signal(callback):
        if callback.num_timesteps == step:
            try:
                os.kill(os.getpid(), number)
            except BaseException:
                if error_type is None:
                    return
            raise error_type("returned a result with an exception set")

    return EachStep(send_signal)


@pytest.mark.parametrize("error_type", [SystemError, None])
@pytest.mark.parametrize(("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_checkpoints_a_run_and_leaves_no_result_in_a_study(number, stop, error_type, tmp_path):
    default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    earlier = signal.signal(number, default)
    try:
        with pytest.raises(stop):
            train(env=ConstantRewardEnv, out=tmp_path / "run", callback=send_signal_at(5, number, error_type), **TINY)
        with pytest.raises(stop):
            run_study(
                env=ConstantRewardEnv,
                out=tmp_path / "study",
                callback=lambda: send_signal_at(5, number, error_type),
                **QUIET,
                **TINY,
            )
        assert signal.getsignal(number) == default
    finally:
        signal.signal(number, earlier)
    assert load_study(tmp_path / "study").runs.empty
    steps = []
    train(
        env=ConstantRewardEnv,
        out=tmp_path / "run",
        resume=True,
        callback=EachStep(lambda cb: steps.append(cb.num_timesteps)),
        **TINY,
    )
    assert steps[0] == (6 if error_type else 7)  # a swallowed signal takes effect when the episode ends


def test_missing_module_is_raised_and_not_stored(tmp_path):
    with pytest.raises(ValueError, match="No module named 'not_installed'"):
        run_study(env=ConstantRewardEnv, out=tmp_path, callback=lambda: __import__("not_installed"), **QUIET, **TINY)
    assert load_study(tmp_path).runs.empty
