import math

import pytest

from sb3_dqn_lessons.experiments.claims import checking
from sb3_dqn_lessons.experiments.claims.checking import STUDIES, Check, Claim, Outcome, check_claims
from sb3_dqn_lessons.experiments.claims.definitions import (
    CLAIMS,
    _compute_block_drawdown,
    _find_take_off_episode,
    select_claims,
)
from sb3_dqn_lessons.experiments.statistics import Estimate
from sb3_dqn_lessons.experiments.studies.records import RunRecord

OVER_30 = Check("", "", 30, math.inf, None)


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (31, 90, "holds"),
        (20, 90, "undecided"),
        (30, 30, "undecided"),
        (-5, 29, "fails"),
        (math.nan, math.nan, "undecided"),
    ],
)
def test_verdict_follows_from_the_whole_interval(low, high, verdict):
    estimate = Estimate((low + high) / 2, low, high)
    assert OVER_30.get_verdict(estimate) == verdict
    assert Outcome(Claim("", "", [OVER_30, OVER_30]), [Estimate(50, 40, 60), estimate]).verdict == verdict


def test_statistics_match_the_published_run_of_lesson_1():
    blocks = [20.8, 17.4, 63.1, 171.8, 160.1, 136.9, 149.5, 138.3, 178.2, 195.6, 192.6, 192.4]
    run = RunRecord("full", 0, returns=[value for value in blocks for _ in range(25)])
    assert _compute_block_drawdown(run) == pytest.approx(34.9)
    assert _find_take_off_episode(run) == 58  # 8 * 63.1 + 2 * 17.4 is the first sum of ten over 500


def test_the_exact_claims_hold(tmp_path):
    outcomes, failed = check_claims(
        select_claims(["parameters", "target", "noisy-max", "deadly-triad"]), tmp_path, 8, 1, False
    )
    assert ([outcome.verdict for outcome in outcomes], failed) == (["holds"] * 4, [])


def test_every_claim_can_be_measured_and_runs_are_shared(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "MIN_SEEDS_FOR_MEAN", 2)
    for name, (recipe, variants) in STUDIES.items():
        if name == "lesson1":
            short = {"total_episodes": 100, "max_episode_steps": 12, "n_final_episodes": 2}
        else:
            short = {"total_timesteps": 150 if name == "triad" else 200, "n_final_episodes": 2}
        monkeypatch.setitem(STUDIES, name, (recipe.change(**short), variants))
    outcomes, failed = check_claims(select_claims([]), tmp_path, 2, 1, False)
    assert (len(outcomes), len(CLAIMS), failed) == (19, 19, [])
    assert all(math.isfinite(estimate.value) for outcome in outcomes for estimate in outcome.estimates)
    assert {outcome.claim.name: outcome.verdict for outcome in outcomes}[
        "greedy-score"
    ] == "undecided"  # two seeds give no interval

    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("seed-*.json")}
    assert repr(check_claims(select_claims(["replay"]), tmp_path, 2, 1, False)[0][0]) in map(repr, outcomes)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("seed-*.json")} == before


def test_misspelt_claim_is_rejected():
    with pytest.raises(ValueError, match="mean 'wobble'"):
        select_claims(["woble"])
