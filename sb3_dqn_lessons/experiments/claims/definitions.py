"""The lessons' claims: first those with an exact answer, then those about what typically happens over many seeds."""

from collections.abc import Callable, Sequence
from functools import cache
from math import copysign, inf, log10, sqrt
from operator import attrgetter

import numpy as np
import torch as th
from scipy import stats
from stable_baselines3.common.logger import Logger

from ...agent import rules
from ...agent.checks import check_name
from ...callbacks import measure_wobble
from ..models import make_model
from ..statistics import Estimate, compare, compute_binomial_interval, compute_mean_interval, compute_t_interval
from ..studies.records import RunRecord
from .checking import EXACT_STUDIES, TIME_LIMIT, Check, Claim, Evidence, Statistic

CLAIMS: dict[str, Claim] = {}
_NO_ESTIMATE = Estimate(np.nan, np.nan, np.nan)
_get_score = attrgetter("score")


def select_claims(names: Sequence[str]) -> list[Claim]:
    """Return the claims with these names, or all of them if ``names`` is empty."""
    for name in names:
        check_name("claim", name, CLAIMS)
    return [CLAIMS[name] for name in dict.fromkeys(names or CLAIMS)]


def _add_claim(name: str, statement: str, *checks: Check) -> None:
    CLAIMS[name] = Claim(name, statement, checks)


def _check_exact(quantity: str, lesson: str, low: float, high: float, compute: Callable[[], float]) -> Check:
    return Check(quantity, lesson, low, high, lambda _: Estimate(*[compute()] * 3))


def _check_mean(
    quantity: str,
    lesson: str,
    low: float,
    high: float,
    statistic: Statistic,
    variant: str = "full",
    study: str = "lesson1",
) -> Check:
    def estimate_mean(evidence: Evidence) -> Estimate:
        compute_interval = compute_t_interval if study in EXACT_STUDIES else compute_mean_interval
        return compute_interval(evidence.read_values(study, variant, statistic))

    return Check(quantity, lesson, low, high, estimate_mean, [(study, variant)])


def _check_fraction(runs: str, lesson: str, low: float, predicate: Statistic, variant: str = "full") -> Check:
    def estimate_fraction(evidence: Evidence) -> Estimate:
        flags = evidence.read_values("lesson1", variant, predicate)
        return _NO_ESTIMATE if np.isnan(flags).any() else compute_binomial_interval(flags)

    return Check(f"fraction of runs {runs}", lesson, low, inf, estimate_fraction, [("lesson1", variant)])


def _check_loss(
    variant: str, lesson: str, low: float, high: float = inf, statistic: Statistic = _get_score, quantity: str = ""
) -> Check:
    """Check by how much a variant of lesson 1 falls short of the full agent."""

    def estimate_loss(evidence: Evidence) -> Estimate:
        samples = [evidence.read_values("lesson1", name, statistic) for name in ("full", variant)]
        return _NO_ESTIMATE if np.isnan(samples).any() else Estimate(*compare(samples[0], samples[1])[:3])

    variants = [("lesson1", "full"), ("lesson1", variant)]
    return Check(quantity or f"score lost by {variant}", lesson, low, high, estimate_loss, variants)


def _check_noisy_max(action_count: int, lesson: float) -> Check:
    def estimate_target(_: Evidence) -> Estimate:
        q_values = np.random.default_rng(action_count).standard_normal((200_000, action_count), np.float32)
        return compute_mean_interval(rules.td_target(0.0, 1.0, rules.select_bootstrap_values(q_values, q_values)))

    low, high = round(lesson - 0.02, 3), round(lesson + 0.02, 3)
    return Check(f"mean target from {action_count} standard normals", f"{lesson}", low, high, estimate_target)


def _check_start_value(case: str, variant: str, value: float) -> Check:
    low, high = round(value * 0.98, 2), round(value * 1.02, 2)
    return _check_mean(f"Q {case}", f"{value:g}", low, high, lambda run: run.start_q[0], variant, "time-limit")


def _check_triad(case: str, variant: str, diverges: bool = False) -> Check:
    quantity = f"log10(1 + size of Q) after 150 updates, {case}"
    lesson, low, high = ("diverges", 3, inf) if diverges else ("stays small", -inf, 0.5)
    return _check_mean(quantity, lesson, low, high, lambda run: log10(1 + abs(run.start_q[0])), variant, "triad")


def _check_correlation(quantity: str, lesson: str, low: float, high: float, replay: bool) -> Check:
    def estimate_correlation(evidence: Evidence) -> Estimate:
        return compute_mean_interval([_compute_angle_correlations(seed)[replay] for seed in evidence.seeds])

    return Check(quantity, lesson, low, high, estimate_correlation)


def _check_bias(case: str, study: str, plain: str, double: str, bias: Statistic) -> tuple[Check, Check]:
    def estimate_reduction(evidence: Evidence) -> Estimate:
        plain_biases, double_biases = (evidence.read_values(study, variant, bias) for variant in (plain, double))
        return compute_mean_interval(plain_biases / 2 - double_biases)

    variants = [(study, plain), (study, double)]
    return (
        _check_mean(f"{case}: plain DQN's overestimate", "", 0, inf, bias, plain, study),
        Check(f"{case}: what double DQN removes beyond half of it", "", 0, inf, estimate_reduction, variants),
    )


def _count_parameters() -> int:
    return sum(parameter.numel() for parameter in make_model("lesson1").q_net.parameters())


def _run_single_update() -> tuple[float, float]:
    """Update once with Q = 12 and a target network's Q = 11. Return the TD target, and the new Q."""
    model = make_model(TIME_LIMIT, learning_rate=0.01, final_learning_rate=None)
    for network, value in (model.q_net, 12.0), (model.q_net_target, 11.0):
        network.load_state_dict({"q_net.0.weight": th.zeros(1, 1), "q_net.0.bias": th.tensor([value])})
    model.set_logger(Logger(None, []))
    model.learn(1)
    estimate = model.q_values(np.ones(1)).item()
    return 12 - copysign(sqrt(model.logger.name_to_value["train/loss"]), 12 - estimate), estimate


@cache
def _compute_angle_correlations(seed: int) -> dict[bool, float]:
    """Return the lag-1 autocorrelation of the pole angles in a batch, for each value of the setting ``replay``."""
    model = make_model("lesson1", seed=seed)
    model.set_logger(Logger(None, []))
    model.learn(2_000)
    correlations = {}
    for replay in False, True:
        model.replay = replay
        indices = model.replay_indices(model.num_timesteps, 1_024, np.random.default_rng(seed))
        angles = model.replay_buffer.observations[indices, 0, 2]
        correlations[replay] = np.corrcoef(angles[:-1], angles[1:])[0, 1]
    return correlations


def _find_take_off_episode(run: RunRecord) -> float:
    means = np.convolve(run.returns, np.full(10, 0.1), "valid")
    return 10 + int(np.argmax(np.append(means, inf) > 50))


def _compute_block_drawdown(run: RunRecord) -> float:
    return measure_wobble(np.reshape(run.returns, (-1, 25)).mean(axis=1), window=1).max_drawdown


def _compute_early_greedy_lead(run: RunRecord) -> float:
    """Return the mean of the greedy evaluations at episodes 20 to 80, minus the ten training returns around each."""
    scores = [score for _, score in run.evaluations[:4]]
    return np.mean([score - np.mean(run.returns[15 + 20 * i : 25 + 20 * i]) for i, score in enumerate(scores)]).item()


def _compute_left_action_bias(run: RunRecord) -> float:
    return float(np.asarray(run.start_q)[:5].mean()) + 0.1


def _estimate_score_std(evidence: Evidence) -> Estimate:
    scores = evidence.read_values("lesson1", "full", _get_score)
    if len(scores) < 20:  # A bootstrap cannot resample the rare low scores that a small sample lacks.
        return Estimate(scores.std(ddof=len(scores) > 1), np.nan, np.nan)
    interval = stats.bootstrap([scores], stats.tstd, method="percentile", rng=0).confidence_interval
    return Estimate(scores.std(ddof=1), *interval)


_add_claim(
    "parameters",
    "The first network has 4,610 parameters.",
    _check_exact("parameters", "4,610", 4610, 4610, _count_parameters),
)
_add_claim(
    "target",
    "With reward 1, gamma 0.99 and a best next value of 11, the target is 11.89, so an estimate of 12 is lowered.",
    _check_exact("the target", "11.89", 11.889, 11.891, lambda: _run_single_update()[0]),
    _check_exact("the estimate after one update", "lower", -inf, 12, lambda: _run_single_update()[1]),
)
_add_claim(
    "noisy-max",
    "The maximum of unbiased noisy estimates is too high.",
    _check_noisy_max(2, 0.564),
    _check_noisy_max(4, 1.029),
    _check_noisy_max(10, 1.539),
)
_add_claim(
    "time-limit",
    "A fall gives the target r, but a time limit must still bootstrap.",
    _check_start_value("before a certain fall", "fall", 1),
    _check_start_value("with the limit handled rightly", "full", 100),
    _check_start_value("with the timeout taken for a fall", "timeout-bug", 66.89),
    _check_start_value("at the start of a true deadline", "deadline", 86.6),
)
_add_claim(
    "deadly-triad",
    "Function approximation, bootstrapping and off-policy data can diverge together, and not with one taken away.",
    _check_triad("with all three", "full", diverges=True),
    _check_triad("with a table", "tabular"),
    _check_triad("without bootstrapping", "no-bootstrap"),
    _check_triad("on-policy", "on-policy"),
)
_add_claim(
    "random-play",
    "Random play lasts about 23 steps.",
    _check_mean("mean length of a random episode", "23", 21, 25, lambda run: np.mean(run.returns), "random"),
)
_add_claim(
    "correlation",
    "Consecutive states are strongly correlated, and a replayed batch is not.",
    _check_correlation("correlation of neighbouring angles, in order", "strong", 0.5, inf, replay=False),
    _check_correlation("the same in a replayed batch", "none", -0.1, 0.1, replay=True),
)
_add_claim(
    "take-off",
    "Little happens for 50 episodes, and learning takes off between 50 and 100.",
    _check_mean("mean return of the first 50 episodes", "19.1", -inf, 35, lambda run: np.mean(run.returns[:50])),
    _check_mean("episode at which the mean of 10 passes 50", "50 to 100", 50, 100, _find_take_off_episode),
)
_add_claim(
    "greedy-score",
    "The finished greedy network averages about 198.",
    _check_mean("last network on 100 fresh episodes", "198", 193, inf, lambda run: run.last_score),
)
_add_claim(
    "wobble",
    "Wobble is typical.",
    _check_fraction(
        "whose blocks of 25 fall by 30", "its one run", 0.5, lambda run: _compute_block_drawdown(run) >= 30
    ),
)
_add_claim(
    "best-beats-last",
    "The best network seen beats the last, and can score 200 in 100 of 100 episodes.",
    _check_mean("best minus last, on fresh episodes", "2", 0, inf, lambda run: run.best_score - run.last_score),
    _check_fraction("whose best is perfect", "its one run", 0, lambda run: run.best_score == 200),
)
_add_claim(
    "exploration-cost",
    "Exploration makes training scores lower than greedy skill.",
    _check_mean("greedy minus training score, while epsilon falls", "", 0, inf, _compute_early_greedy_lead),
    _check_mean("the same at the end", "5.5", 0, inf, lambda run: run.last_score - np.mean(run.returns[-10:])),
)
_add_claim("replay", "Replay matters a lot.", _check_loss("no-replay", "67", 30))
_add_claim("target-network", "The target network helps only a little.", _check_loss("no-target", "10", -inf, 30))
_add_claim(
    "reliability",
    "With neither trick, results are unreliable; even with both, they vary.",
    _check_fraction("under 100, with neither", "0.4", 0.1, lambda run: run.score < 100, "neither"),
    Check("standard deviation of the score, with both", "27", 10, inf, _estimate_score_std, [("lesson1", "full")]),
)
_add_claim(
    "settings",
    "Results depend on the buffer size, the batch size and the target period.",
    *(_check_loss(variant, "", 0) for variant in ("buffer_size=500", "batch_size=8", "target_update_interval=5000")),
)
_add_claim(
    "lesson2-score",
    "Lesson 2's recipe ends at 500.",
    _check_mean("mean greedy score at the end", "500", 475, inf, _get_score, study="lesson2"),
)
_add_claim(
    "double",
    "Double DQN greatly reduces overestimation: it removes half or more.",
    *_check_bias("ten noisy actions, short memory", "maximization", "full", "double", _compute_left_action_bias),
    *_check_bias(
        "ten noisy actions, long memory", "maximization", "long-memory", "long-memory-double", _compute_left_action_bias
    ),
    *_check_bias("lesson 2", "lesson2", "no-double", "full", lambda run: np.mean(run.value_bias, axis=0)[3]),
)
_add_claim(
    "timeout-bug",
    "Taking a timeout for a fall is a costly mistake.",
    _check_loss("timeout-bug", "", 10),
    _check_loss("timeout-bug", "", 0, inf, lambda run: max(run.start_q), "value of the start state lost by it"),
)
