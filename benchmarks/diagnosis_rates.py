"""Measure how well DiagnosisCallback distinguishes lesson 1's variants, and its CPU time."""

from tempfile import TemporaryDirectory
from time import process_time

import typer

from sb3_dqn_lessons import run_study, train
from sb3_dqn_lessons.callbacks import DiagnosisCallback


def measure_time_fraction(seed: int) -> float:
    """Return the callback's CPU time, images included, as a fraction of the rest of a lesson 1 run."""
    callback_seconds = 0.0

    def patch_with_timer(name: str) -> None:
        def call_with_timer(self: DiagnosisCallback) -> object:
            nonlocal callback_seconds
            start = process_time()
            result = originals[name](self)
            callback_seconds += process_time() - start
            return result

        setattr(DiagnosisCallback, name, call_with_timer)

    originals = {name: getattr(DiagnosisCallback, name) for name in ("on_step", "on_training_end")}
    for name in originals:
        patch_with_timer(name)
    with TemporaryDirectory() as directory:
        start = process_time()
        train("lesson1", seed=seed, out=directory)
        total_seconds = process_time() - start
    for name in originals:
        delattr(DiagnosisCallback, name)  # They were inherited.
    return callback_seconds / (total_seconds - callback_seconds)


def main(seeds: int = 10, jobs: int = -1, out: str = "runs/diagnosis") -> None:
    """Print the table. The thresholds were chosen on seeds 100 to 104."""
    study = run_study("lesson1", seeds=seeds, out=out, n_jobs=jobs)
    print(study.diagnosis.round(1).to_string())
    train("lesson1", total_episodes=40)  # Loads the compiled code.
    print("Fraction of a run's time:", ", ".join(f"{measure_time_fraction(seed):.1%}" for seed in range(3)))


if __name__ == "__main__":
    typer.run(main)
