"""What a study concludes from its scores, and when it stops."""

import math

import numpy as np
import pytest
from scipy import stats
from study_toys import QUIET, TINY, ConstantRewardEnv
from synthetic_studies import SETTINGS, make_record, write_study, write_sweep
from toys import EachStep

from sb3_dqn_lessons import compare, load_study, run_study
from sb3_dqn_lessons.experiments.studies.jobs import Job, JobResult
from sb3_dqn_lessons.experiments.studies.manifest import check_reference_scores
from sb3_dqn_lessons.experiments.studies.records import RunRecord, get_record_path
from sb3_dqn_lessons.experiments.studies.resampling import compute_area
from sb3_dqn_lessons.pages.findings import list_findings
from sb3_dqn_lessons.pages.tables import make_comparison_table, make_ranking_table, make_tasks_table

NOISE = np.random.default_rng(0).normal(0, 1, (4, 100))


def standardize(values):
    return stats.zscore(values, ddof=1)


def test_failed_run_has_no_score_but_counts_against_its_variant(tmp_path):
    healthy = 50 + NOISE[0, :20]
    scores = {"full": [None] * 20, "steady": healthy, "brittle": [51, 52, 53, 54, 55] + [None] * 15}
    study = write_study(tmp_path, scores, baseline="full")
    assert study.baseline == "steady"
    np.testing.assert_allclose(study.summary["mean"], [math.nan, np.mean(healthy), 53])
    assert study.comparisons.verdict.to_dict() == {"full": "worse", "brittle": "worse"}
    assert study.ranking.standing.to_dict() == {"steady": "best", "brittle": "behind", "full": "behind"}
    text = " ".join(list_findings(study))
    assert "full cannot be the baseline" in text
    assert "more slowly" not in text
    np.testing.assert_array_equal(study.curves["full"][0].training, [0, 0, 0] + [math.nan] * 7)


def test_crashed_run_keeps_its_curve(tmp_path):
    def make_callback():
        return EachStep(lambda callback: 1 / (7 - callback.num_timesteps))

    study = run_study("lesson1", ["full"], 1, tmp_path, env=ConstantRewardEnv, callback=make_callback, **QUIET, **TINY)
    (record,) = study.records("full")
    assert (record.status, record.score, record.returns, record.steps) == ("crashed", None, [2, 2, 2], 7)


@pytest.mark.parametrize(
    ("scores", "headline"),
    [
        (
            {"a": [100, 150, 190, 50, 10], "b": [230, 231, 232, None, None]},
            "a ranks first, with a mean score of 100.0, because failed runs count. b averages 231.0 where it finished, "
            "but failed on 2 of 5 seeds. Whether a is ahead of b is undecided.",
        ),
        (
            {"a": [100] * 3, "b": [230, 232, None]},
            "b has the highest mean score, 231.0 where it finished, but failed on 1",
        ),
        ({"a": [7], "b": [None]}, "a is the only variant with a finished run. Its mean score is 7.00."),
        ({"a": [7], "b": [5], "c": [None]}, "a has the highest mean score, 7.00. Whether it is ahead of b and c is"),
        ({"a": [500] * 5, "b": [500] * 5}, "a and b share the highest mean score, 500.0."),
        (
            {"a": range(5), "b": range(50, 55)},
            "b has the highest mean score, 52.0. The test puts it ahead of every other",
        ),
        ({"a": [None], "b": [None]}, "Every run failed, so there is no score. The first cause: synthetic failure"),
    ],
)
def test_headline_agrees_with_the_scores(scores, headline, tmp_path):
    assert list_findings(write_study(tmp_path, scores))[0].startswith(headline)


def test_ranking_separates_tied_from_behind(tmp_path):
    means = {"full": 40, "good": 50, "similar": 49.9, "poor": 30}
    study = write_study(tmp_path, {name: mean + NOISE[0, :12] for name, mean in means.items()})
    expected = [("good", "best"), ("similar", "tied"), ("full", "behind"), ("poor", "behind")]
    assert [*study.ranking.standing.items()] == expected
    assert study.speed.verdict.tolist() == ["better", "better", "worse"]
    assert load_study(tmp_path, baseline="poor").comparisons.verdict.tolist() == ["better"] * 3


def test_ranking_tests_the_baseline_like_every_other_row(tmp_path):
    # A difference of 1.25 standard deviations passes the test for 3 comparisons, and not that for all 6 pairs.
    noise = standardize(NOISE[0, :10])
    study = write_study(tmp_path, {"full": 50 + noise, "best": 51.25 + noise, "copy": 50 + noise, "poor": 9 + noise})
    assert study.comparisons.verdict["best"] == "better"
    assert study.ranking.standing.to_dict() == {"best": "best", "full": "tied", "copy": "tied", "poor": "behind"}
    assert "it beats the baseline, the stricter test among all pairs" in list_findings(study)[0]


def test_collapse_threshold_ignores_an_outlier(tmp_path):
    study = write_study(tmp_path / "a", {"best": [80, 90, 100, 110, 500], "poor": [10, 20, 49, 60, None]})
    assert study.summary.collapsed.tolist() == [0, 0.8]
    assert make_ranking_table(study, study.tasks["Toy"])[0][-1] == "Failed or under 50.0"
    study = write_study(tmp_path / "b", {"unlearned": [-1, -2, 0]})
    assert study.summary.collapsed.tolist() == [0]
    assert make_ranking_table(study, study.tasks["Toy"])[0][-1] == "Failed"
    study = write_study(tmp_path / "c", {"full": [1, 2, 3, 4]}, settings=SETTINGS | {"collapse_below": 3.5})
    assert study.summary.collapsed.tolist() == [0.75]


def test_comparison_row_estimates_the_seeds_needed(tmp_path):
    study = write_study(tmp_path, {"a": [500, 500, 500, 300, 400], "b": [500, 500, 100, 200, 300]})
    header, row = make_comparison_table(study, study.tasks["Toy"])
    cells = dict(zip(header, row, strict=True))
    assert (cells["Interval"], cells["Seeds to decide"]) == ("none", "about 23")


def test_area_by_hand():
    record = RunRecord("full", 0, returns=[10, 20, 60], ends=[2, 4, 10], evaluations=[[2, 1], [4, 3]])
    assert compute_area(record, 3, by_episodes=True, greedy=False) == pytest.approx((10 + 15 + 30) / 3)
    assert compute_area(record, 10, by_episodes=False, greedy=False) == (3 * 10 + 6 * 15 + 30) / 10
    assert compute_area(record, 5, by_episodes=False, greedy=True) == (1 + 1 + 2 + 3 + 3) / 5


def test_area_is_the_mean_height_of_the_plotted_curve(tmp_path):
    def set_long_episodes(record):  # As on CartPole, the episodes with high returns take most of the steps.
        record.returns = [10] * 40 + [300] * 2
        record.ends = np.cumsum(record.returns).tolist()

    study = write_study(tmp_path, {"full": [1, 2]}, set_long_episodes, settings=SETTINGS | {"total_timesteps": 1_000})
    assert study.summary.area["full"] == pytest.approx(study.get_mean_curve("full").value.mean())


def test_study_reports_that_nothing_was_learned(tmp_path):
    text = " ".join(
        list_findings(run_study("lesson1", ["full"], 2, tmp_path / "a", env=ConstantRewardEnv, **QUIET, **TINY))
    )
    assert "No run made an update" in text
    assert "No run on ConstantRewardEnv ends clearly better than it began" in text
    assert "No run" not in " ".join(list_findings(write_study(tmp_path / "b", {"full": [500] * 12})))


def test_study_stops_when_decided_in_any_order_of_runs(tmp_path, monkeypatch):
    means, completed = {"full": 50, "no-target": 40, "no-replay": 49, "neither": 50}, []

    def make_fake_record(job):
        completed.append((job.variant, job.seed))
        return make_record(job.variant, job.seed, means[job.variant] + NOISE[list(means).index(job.variant), job.seed])

    def extend_study(seeds, until_decided=True):
        return run_study(seeds=seeds, out=tmp_path, total_episodes=10, until_decided=until_decided, **QUIET)

    monkeypatch.setattr(Job, "run", lambda job: JobResult(make_fake_record(job)))
    study = extend_study(40)
    assert study.comparisons.verdict.tolist() == ["worse", "worse", "undecided"]
    run_counts = study.summary.runs.to_dict()
    assert (run_counts["full"], run_counts["no-target"], run_counts["neither"], study.missing) == (30, 10, 30, 0)
    assert study.comparisons.seeds.tolist() == [10, run_counts["no-replay"], 30]
    assert list_findings(study)[-1].startswith("The next interim analysis is at 50 seeds.")

    # A kill leaves any subset of the runs, and the same ones are trained again.
    lost = completed[3::7]
    for run in lost:
        get_record_path(tmp_path, *run).unlink()
    assert load_study(tmp_path).missing > 0
    completed.clear()
    assert extend_study(40).comparisons.equals(study.comparisons)
    assert sorted(completed) == sorted(lost)

    extended = extend_study(50)
    assert extended.summary.runs.to_dict() == run_counts | {"full": 50, "neither": 50}
    assert extended.comparisons[:2].equals(study.comparisons[:2])
    assert extended.speed[:1].equals(study.speed[:1])
    assert "tends to overstate" in " ".join(list_findings(extend_study(10, until_decided=False)))
    assert extend_study(50, until_decided=False).comparisons.seeds.tolist() == [50] * 3


def test_stored_analysis_off_the_schedule_keeps_its_verdict_and_is_not_repeated(tmp_path):
    def compare_stored(name, scores, moved_analysis):
        scores = {"full": 50 + noise, "new": scores}
        study = write_study(tmp_path / name, scores, until_decided=True, moved_analysis=moved_analysis)
        return study.comparisons.verdict["new"], study.comparisons.seeds["new"]

    noise = np.resize([1.0, -1.0], 15)
    # The first is significant at 12 seeds only, and the second at 15 only.
    early, late = np.append(51.4 + noise[:12], [40] * 3), 51.15 + noise
    assert compare(late, 50 + noise, 1 / 0.15).verdict == "better"
    assert compare_stored("a", early, 12) == ("better", 12)
    assert compare_stored("b", early, None) == ("undecided", 15)
    assert compare_stored("c", late, 12) == ("undecided", 12)


def write_benchmark(directory, scores):
    """Store a study of full and PPO with these scores by task."""
    bases = {"full": {}, "PPO": {"algorithm": "PPO"}}
    return write_sweep(directory, bases, {"env": list(scores)}, lambda base, env: scores[env][base == "PPO"])


def test_variants_are_named_with_their_algorithm_and_without_their_task(tmp_path):
    study = write_benchmark(tmp_path, {"A": ([1, 3], [5, None]), "B": ([30, 30], [30, 30])})
    assert make_tasks_table(study) == [
        ["Variant", "Mean rank", "A", "B"],
        ["full (LessonDQN)", "1.2", "2.00 (baseline)", "30.0 (baseline)"],
        ["PPO", "1.8", "5.00 (undecided, 1 failed)", "30.0 (undecided)"],
    ]
    assert "env=A" not in " ".join(list_findings(study))


def test_aggregate_by_hand(tmp_path):
    scores = {"A": ([0, 4, 6, 99], [10, None, 8]), "B": ([-30, -20, -10], [-30, -30, -20]), "Tied": ([7] * 3, [7] * 3)}
    study = write_benchmark(tmp_path, scores)
    assert study.reference_scores == {"A": (0, 99), "B": (-30, -10)}
    assert study.aggregate.iqm.tolist() == pytest.approx([(4 / 99 + 6 / 99 + 0.5) / 4, (8 / 99 + 10 / 99) / 4])
    assert study.aggregate[["seeds", "tasks"]].to_numpy().tolist() == [[3, 2], [3, 2]]
    assert study.aggregate.low.isna().all()

    references = {"A": (2, 10), "B": (-40, -20), "Tied": (0, 7), "Unused": (0, 1)}
    study = load_study(tmp_path, reference_scores=references)
    # The failed run gets the lowest score on A, which is under the low reference.
    np.testing.assert_allclose(study.normalized_scores["PPO"], [[1, 0.5, 1], [-0.25, 0.5, 1], [0.75, 1, 1]])
    assert study.aggregate.iqm["PPO"] == pytest.approx((0.5 + 0.75 + 1 + 1 + 1) / 5)
    assert study.performance_profiles.loc[0.5].to_dict() == pytest.approx({"full": 5 / 9, "PPO": 6 / 9})


@pytest.mark.parametrize(
    ("references", "message"),
    [
        ({"A": (0, 1), "b": (0, 1)}, r"lacks the tasks \['B'\]"),
        ({"A": (1, 1), "B": (0, 1)}, r"reference_scores\['A'\].*low < high, got \(1, 1\)"),
        ({"A": 500, "B": (0, 1)}, "got 500"),
        ({"A": (0, math.inf), "B": (0, 1)}, "finite"),
    ],
)
def test_invalid_reference_scores_are_rejected(references, message, tmp_path):
    write_benchmark(tmp_path, {"A": ([1], [2]), "B": ([1], [2])})
    with pytest.raises(ValueError, match=message):
        load_study(tmp_path, reference_scores=references)


def test_an_id_names_a_task_unless_it_is_ambiguous():
    assert check_reference_scores({"A": (0, 1)}, ["A (200 steps)"]) == {"A (200 steps)": [0, 1]}
    with pytest.raises(ValueError, match=r"lacks the tasks \['A \(200 steps\)'\]"):
        check_reference_scores({"A": (0, 1)}, ["A", "A (200 steps)"])


def test_logged_scalars_are_averaged_per_interval_and_over_seeds(tmp_path):
    def add_scalars(record):  # Episodes last 5 steps.
        record.scalars = {"my/x": [[10, 1], [12, 3 + 4 * record.seed], [20 + 5 * record.seed, 6]]}

    curve = write_study(tmp_path, {"full": [1, 2]}, add_scalars).get_scalar_curve("full", "my/x").value
    np.testing.assert_allclose(curve[:6], [math.nan, (2 + 4) / 2, (4 + 14 / 3) / 2, (6 + 16 / 3) / 2, 6, math.nan])
