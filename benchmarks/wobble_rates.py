"""Measure how often `measure_wobble` reports a dip that is not there, and finds one that is."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from sb3_dqn_lessons.callbacks.wobble import measure_wobble
from sb3_dqn_lessons.experiments.logs.analysis import analyse_run
from sb3_dqn_lessons.pages.wobble_plot import plot_wobble

WINDOW = 25
type Noise = Callable[[np.random.Generator, int], np.ndarray]

# Each has mean 0 and standard deviation 1.
NOISES: dict[str, Noise] = {
    "Gaussian": lambda rng, n: rng.normal(size=n),
    "skewed up (exponential)": lambda rng, n: rng.exponential(size=n) - 1,
    "skewed down (exponential)": lambda rng, n: 1 - rng.exponential(size=n),
    "skewed up (log-normal)": lambda rng, n: (rng.lognormal(size=n) - 1.6487) / 2.1612,
    "skewed down (log-normal)": lambda rng, n: (1.6487 - rng.lognormal(size=n)) / 2.1612,
}
SUCCESS_RATES = (0.1, 0.5, 0.9)


def make_rising_curve(n: int, length: int) -> np.ndarray:
    """Rise from 0 to 1 over ``length`` episodes, and stay there."""
    return np.minimum(1.0, np.arange(1, n + 1) / length)


def sample_returns(rng: np.random.Generator, means: np.ndarray, kind: str | float) -> np.ndarray:
    """Add noise of a quarter of the rise, or sample Bernoulli returns whose success rate rises from 0 to ``kind``."""
    if isinstance(kind, str):
        return means + NOISES[kind](rng, len(means)) / 4
    return (rng.random(len(means)) < kind * means).astype(float)


def has_false_alarm(rng: np.random.Generator, n: int, kind: str | float, rise_length: int) -> bool:
    """Return whether a curve that never falls gets a dip."""
    return bool(measure_wobble(sample_returns(rng, make_rising_curve(n, rise_length), kind), WINDOW).dips)


def is_drop_detected(rng: np.random.Generator, n: int, kind: str | float, plateau: int | None = None) -> bool:
    """Drop 30% of the rise for two windows, and return whether a dip is reported there.

    The rise takes a third of the run. The drop comes ``plateau`` episodes later; by default anywhere that leaves two
    windows before it.
    """
    means = make_rising_curve(n, n // 3)
    start = n // 3 + (int(rng.integers(2 * WINDOW, n - n // 3 - 2 * WINDOW + 1)) if plateau is None else plateau)
    means[start : start + 2 * WINDOW] -= 0.3
    dips = measure_wobble(sample_returns(rng, means, kind), WINDOW).dips
    return any(start - WINDOW <= dip.start < start + 2 * WINDOW for dip in dips)


def time_million_episodes(rng: np.random.Generator) -> None:
    """Time the measurement alone, and then reading, measuring and plotting a Monitor file."""
    returns = rng.normal(size=1_000_000)
    started = time.process_time()
    report = measure_wobble(returns, WINDOW)
    print(f"A million flat Gaussian episodes: {time.process_time() - started:.1f} s, {len(report.dips)} dips")
    with tempfile.TemporaryDirectory() as directory:
        rows = (f"{value:.6f},20,{i / 7:.6f}\n" for i, value in enumerate(returns))
        Path(directory, "monitor.csv").write_text("r,l,t\n" + "".join(rows))
        started = time.process_time()
        plot_wobble(analyse_run(directory), Path(directory, "wobble.png"))
        print(f"The same from monitor.csv, with the plot: {time.process_time() - started:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="curves for each figure")
    parser.add_argument("--seed", type=int, default=1000, help="the thresholds were chosen on seeds below 10")
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)

    def measure_rate(trial: Callable[..., bool], *settings: object) -> str:
        return f"{np.mean([trial(rng, *settings) for _ in range(arguments.runs)]):.1%}"

    print("| Returns | Flat, 300 | Rising, 300 | Flat, 3,000 | Rising, 3,000 | Found, 300 | Found, 3,000 |")
    print("|---" * 7 + "|")
    kinds: list[str | float] = [*NOISES, *SUCCESS_RATES]
    for kind in kinds:
        cells = [measure_rate(has_false_alarm, n, kind, length) for n in (300, 3000) for length in (1, n // 3)]
        # Bernoulli noise is set by its rate, and cannot be a quarter of the rise.
        cells += [measure_rate(is_drop_detected, n, kind) if kind in NOISES else "" for n in (300, 3000)]
        print("|", " | ".join([kind if isinstance(kind, str) else f"success rate {kind}", *cells]), "|", flush=True)
    for plateau in (0, WINDOW):
        print(
            f"Gaussian, 300, drop {plateau} episodes after the rise: found",
            measure_rate(is_drop_detected, 300, "Gaussian", plateau),
        )
    time_million_episodes(rng)


if __name__ == "__main__":
    main()
