from stable_baselines3 import A2C
from study_toys import QUIET, TINY, ConstantRewardEnv
from synthetic_studies import write_study
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dqn_lessons import Recipe, run_study, train
from sb3_dqn_lessons.experiments.studies.tensorboard_logs import write_tensorboard_logs
from sb3_dqn_lessons.pages.figures import plot_diagnosis
from sb3_dqn_lessons.pages.findings import list_findings

SHORT = TINY | {"total_episodes": 12, "learning_starts": 4, "batch_size": 4, "env": ConstantRewardEnv}


def read_scalars(directory, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(directory)).Reload().Scalars(tag)]


def test_a_run_logs_its_symptoms_and_keeps_them_through_a_resume(tmp_path):
    first = train("lesson1", out=tmp_path, **SHORT)
    run = train("lesson1", out=tmp_path, resume=True, **SHORT | {"total_episodes": 20})
    assert [measurement.timestep for measurement in run.symptoms] == [24, 40] and run.symptoms[0] == first.symptoms[0]
    assert read_scalars(tmp_path / "tensorboard", "diagnosis/ceiling") == [(24, 100), (40, 100)]
    assert run.diagnosis.peak_value == max(measurement.value for measurement in run.symptoms)
    assert train("lesson1", out=tmp_path, resume=True, **SHORT | {"total_episodes": 20}).symptoms == run.symptoms


def test_a_study_stores_them_where_the_algorithm_has_any():
    study = run_study("lesson1", ["full"], 1, **QUIET, **SHORT)
    assert (
        next(study.records("full")).symptoms
        == [list(measurement) for measurement in train("lesson1", **SHORT).symptoms]
        != []
    )
    assert train(Recipe(algorithm=A2C, env=ConstantRewardEnv, total_timesteps=5, n_final_episodes=1)).diagnosis is None


def test_the_report_names_the_fault_of_each_variant(tmp_path):
    # For each seed, the final value and the old error. The new error is 1, and the bounds are 0 and 100.
    measurements = {
        "sound": [(90, 1), (99, 1), (400, 3)],
        "rising": [(900, 1), (500, 1), (80, 1)],
        "falling": [(-1_372, 1), (-900, 1), (80, 1)],
        "forgetful": [(70, 4), (70, 6), (70, 5)],
    }

    def add_symptoms(record):
        value, error = measurements[record.variant][record.seed]
        record.symptoms = [[10, 5, 100, 150, error, 1, 0], [50, value, 100, 150, error, 1, 0]]

    study = write_study(tmp_path, {name: [1, 2, 3] for name in measurements}, add_symptoms)
    assert study.diagnosis.loc["sound"].to_dict() == {
        "runs": 3, "runs_away": 1, "peak_value": 99, "floor": 0, "ceiling": 100, "forgets": 1, "forgetting": 1
    }  # fmt: skip
    text = " ".join(list_findings(study))
    assert "Values run away in rising (2 of 3 runs; as far as 900.0, against bounds of 0.0 to 100.0)" in text
    assert "falling (2 of 3 runs; as far as -1,372.0," in text
    assert "The network forgets in forgetful (3 of 3 runs; its error on old experience is typically 5.0 times" in text
    assert plot_diagnosis(study, list(measurements), "value").axes[0].get_ylim()[0] < -900
    write_tensorboard_logs(study)
    log_directory = tmp_path / "tensorboard/mean/rising"
    assert read_scalars(log_directory, "diagnosis/value")[-1] == (10, 500)
    assert [read_scalars(log_directory, f"diagnosis/{tag}")[-1][1] for tag in ("ceiling", "forgetting")] == [100, 1]


def test_a_run_that_diverged_between_measurements_is_not_counted_as_stable(tmp_path):
    def add_symptoms(record):
        record.symptoms = [[10, 5, 100, 150, 1, 1, 0]]
        record.status = "diverged" if record.score is None else "ok"

    assert write_study(tmp_path, {"full": [1, None, None]}, add_symptoms).diagnosis.runs.tolist() == [1]
