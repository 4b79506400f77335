import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chi2_contingency

from sb3_dqn_lessons.callbacks.support.dip_finder import compute_evidence
from sb3_dqn_lessons.callbacks.wobble import measure_wobble

LESSON_BLOCKS = [20.8, 17.4, 63.1, 171.8, 160.1, 136.9, 149.5, 138.3, 178.2, 195.6, 192.6, 192.4]


def make_step_curve(*pieces):
    return np.concatenate([np.full(length, float(level)) for level, length in pieces])


def test_the_lessons_blocks():
    report = measure_wobble(LESSON_BLOCKS, window=1)
    assert (report.peak, report.final, report.max_drawdown) == (195.6, 192.4, pytest.approx(34.9))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(-1e6, 1e6), min_size=8, max_size=80), st.integers(1, 8))
def test_report_matches_numpy(returns, window):
    means = np.convolve(returns, np.ones(window) / window, "valid")
    expected = means.max(), means[-1], (np.maximum.accumulate(means) - means).max()
    report = measure_wobble(returns, window)
    assert (report.peak, report.final, report.max_drawdown) == pytest.approx(expected, abs=1e-6)


def test_evidence_on_two_values_is_the_g_test():
    pool = make_step_curve((7, 45), (-2, 5), (7, 10), (-2, 15))
    expected = chi2_contingency([[45, 5], [10, 15]], correction=False, lambda_="log-likelihood").statistic
    assert compute_evidence(pool, 25) == pytest.approx(expected)


def test_dips_have_their_start_depth_and_recovery():
    report = measure_wobble(make_step_curve((200, 100), (120, 60), (200, 100), (50, 40)))
    first, second = report.dips
    # Two low returns in the window are 8% of the depth, and three are 12%.
    assert (first.start, first.level, first.depth, first.recovery) == (100, 200, 80, 160 + 22)
    assert (second.start, second.level, second.depth, second.recovery) == (260, 200, 150, None)
    assert 100 < first.detected < 115
    assert str(report).splitlines()[1:] == [
        "2 dips beyond the noise:",
        "  episode 100: fell 80.0 from 200.0, recovered at episode 182",
        "  episode 260: fell 150.0 from 200.0, not recovered",
    ]


def test_few_failures_are_noise_but_a_short_collapse_is_a_dip():
    assert measure_wobble(make_step_curve((200, 200), (10, 3), (200, 100))).dips == []
    assert [dip.start for dip in measure_wobble(make_step_curve((200, 200), (10, 10), (200, 100))).dips] == [200]


def test_a_slow_decline_under_heavy_noise_is_found():
    returns = np.random.default_rng(100).normal(np.linspace(1, 0, 20_000))
    assert measure_wobble(returns).dips


@pytest.mark.parametrize("n", [300, 3000])
@pytest.mark.parametrize("kind", ["normal", "skewed", "coin"])
def test_few_false_alarms(n, kind):
    rng = np.random.default_rng(101)
    skills = [np.ones(n), np.linspace(0, 1, n)] * 50
    noise = {
        "normal": rng.normal,
        "skewed": lambda s: s - rng.exponential(size=n),
        "coin": lambda s: rng.binomial(1, s / 2),
    }
    assert sum(bool(measure_wobble(noise[kind](skill)).dips) for skill in skills) <= 5


def test_injected_drop_is_detected():
    rng = np.random.default_rng(102)
    skill = np.concatenate([np.linspace(0, 1, 100), make_step_curve((1, 75), (0.7, 50), (1, 75))])
    reports = [measure_wobble(rng.normal(skill, 0.25)) for _ in range(200)]
    found = [dip for report in reports for dip in report.dips[:1] if 150 <= dip.start < 225]
    assert len(found) >= 180
    # The lowest of several noisy means lies a little below the true floor.
    assert 0.3 < np.median([dip.depth for dip in found]) < 0.4


@pytest.mark.parametrize(("scale", "shift"), [(1, -1000), (1e-6, 0), (37.3, 1e7), (0.1, -0.7)])
@pytest.mark.parametrize("coin", [False, True])
def test_shifting_and_scaling_finds_the_same_dips(scale, shift, coin):
    rng = np.random.default_rng(103)
    skill = np.tile(make_step_curve((0.9, 120), (0.3, 60)), 30)
    returns = rng.binomial(1, skill) if coin else rng.normal(skill, 0.4)
    dips, moved = measure_wobble(returns).dips, measure_wobble(returns * scale + shift).dips
    assert len(dips) > 20
    assert [dip[:3] for dip in moved] == [dip[:3] for dip in dips]
    assert [dip.depth / scale for dip in moved] == pytest.approx([dip.depth for dip in dips])


def test_dip_requires_eleven_values():
    assert measure_wobble(make_step_curve((1, 7), (0, 4)), 1).dips
    for high in range(11):
        assert "Too few episodes to tell" in str(measure_wobble(make_step_curve((1, high), (0, 10 - high)), 1))


def test_outlier_does_not_hide_a_dip():
    returns = np.random.default_rng(104).normal(make_step_curve((1, 150), (0.6, 50), (1, 50)), 0.25)
    returns[140] = -2
    assert len(measure_wobble(returns).dips) == 1


def test_level_and_depth_are_on_the_stated_window_even_for_a_shallow_dip():
    returns = np.random.default_rng(105).normal(np.tile(make_step_curve((1, 600), (0.6, 400)), 8), 0.6)
    means, dips = np.convolve(returns, np.ones(25) / 25, "valid"), measure_wobble(returns).dips
    assert len(dips) > 4
    for dip in dips:
        during = means[dip.start - 25 : None if dip.recovery is None else dip.recovery - 24]
        assert (dip.level, dip.depth) == pytest.approx((during[0], during[0] - during.min()))


def test_short_curves():
    assert math.isnan(measure_wobble([]).peak)
    report = measure_wobble([9, 1, 2])
    assert (report.peak, report.final, report.max_drawdown, report.dips) == (4, 4, 0, [])
    assert "Too few episodes" in str(report)


@pytest.mark.parametrize(
    ("returns", "window", "message"),
    [([1, math.nan], 1, r"returns\[1\] must be finite"), ([1], 0, "window"), (np.ones((3, 2)), 1, r"shape \(3, 2\)")],
)
def test_bad_input_is_rejected(returns, window, message):
    with pytest.raises(ValueError, match=message):
        measure_wobble(returns, window)
