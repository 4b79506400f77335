"""Run the studies that the claims share, and derive each claim's verdict from its confidence intervals."""

from collections.abc import Callable, Sequence
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th

from ...callbacks.support.checks import check_integer
from ...wrappers import FiniteHorizon
from ..recipes import LESSON1, LESSON2, VARIANTS, Recipe
from ..statistics import MIN_SEEDS_FOR_MEAN, Estimate
from ..studies.jobs import Workers
from ..studies.planning import Request, make_plan
from ..studies.records import read_record
from ..studies.running import run_plan

PROBES = "sb3_dqn_lessons.probes:"
type Statistic = Callable[[Any], Any]  # Receives the RunRecord of a finished run, in which no score is None.
# Their runs are short and all converge to one value, so they always get the seeds that an interval needs.
EXACT_STUDIES = "time-limit", "triad"


# Stored studies contain the names of these three factories.
def deadline() -> gym.Env:
    """Return the one-state task with a true deadline of 200 steps."""
    return FiniteHorizon(gym.make(f"{PROBES}OneState-v0"))


def tabular_triad() -> gym.Env:
    """Return the triad without function approximation."""
    return gym.make(f"{PROBES}DeadlyTriad-v0", tabular=True)


def on_policy_triad() -> gym.Env:
    """Return the triad without off-policy data."""
    return gym.make(f"{PROBES}DeadlyTriad-v0", on_policy=True)


_PROBE = Recipe(n_eval_episodes=1, n_final_episodes=1, eval_freq=10**6).change(
    loss="mse", max_grad_norm=None, train_freq=1, learning_starts=0, buffer_size=20_000, net_arch=[]
)
TIME_LIMIT = _PROBE.change(
    name="time-limit",
    env=f"{PROBES}OneState-v0",
    total_timesteps=20_000,
    learning_rate=0.1,
    final_learning_rate=0.0,
    batch_size=64,
    target_update_interval=1,
)
TRIAD = _PROBE.change(
    name="triad",
    env=f"{PROBES}DeadlyTriad-v0",
    total_timesteps=150,
    learning_rate=0.05,
    policy_kwargs={"optimizer_class": th.optim.SGD},
    target_network=False,
    batch_size=8,
)
# A small buffer and rare target updates, so that the two networks learn from different noise, as double Q-learning
# assumes. The run ends halfway between two target updates.
MAXIMIZATION = _PROBE.change(
    name="maximization",
    env=f"{PROBES}MaximizationBias-v0",
    total_timesteps=4_500,
    gamma=1.0,
    learning_rate=0.01,
    buffer_size=200,
    target_update_interval=1_000,
    exploration_final_eps=1.0,
)

# Each study's recipe, and the variants that it has in addition to VARIANTS.
STUDIES: dict[str, tuple[Recipe, dict[str, dict[str, Any]]]] = {
    "lesson1": (
        LESSON1,
        {
            "random": {"exploration_final_eps": 1.0, "gradient_steps": 0},
            "buffer_size=500": {"buffer_size": 500},
            "batch_size=8": {"batch_size": 8},
            "target_update_interval=5000": {"target_update_interval": 5_000},
        },
    ),
    "lesson2": (LESSON2.change(value_bias_freq=20_000), {}),
    "time-limit": (
        TIME_LIMIT,
        {
            "fall": {"max_episode_steps": 1, "timeout_bug": True, "total_timesteps": 1_000},
            # The true values lie on a smooth curve, which a ReLU network misses by 2% at its end.
            "deadline": {
                "env": deadline,
                "policy_kwargs": {"net_arch": [32], "activation_fn": th.nn.Tanh},
                "learning_rate": 0.03,
            },
        },
    ),
    "triad": (
        TRIAD,
        {
            "tabular": {"env": tabular_triad},
            "on-policy": {"env": on_policy_triad},
            "no-bootstrap": {"timeout_bug": True},  # The target is then the true return, 0.
        },
    ),
    "maximization": (
        MAXIMIZATION,
        {"long-memory": {"buffer_size": 10_000}, "long-memory-double": {"buffer_size": 10_000, "double": True}},
    ),
}


class Evidence:
    """Reads the runs of ``STUDIES``, each of which has a subdirectory of ``directory``.

    :ivar failed: The study, variant and seed of each failed run that was read.
    """

    def __init__(self, directory: Path, seed_count: int) -> None:
        self.directory, self.seeds = directory, range(seed_count)
        self.failed: set[tuple[str, str, int]] = set()

    def get_seeds(self, study: str) -> range:
        return range(max(len(self.seeds), MIN_SEEDS_FOR_MEAN)) if study in EXACT_STUDIES else self.seeds

    def read_values(self, study: str, variant: str, statistic: Statistic) -> np.ndarray:
        """Return ``statistic`` of each run. A failed run gives NaN, which leaves its claim undecided."""
        records = [read_record(self.directory / study, variant, seed) for seed in self.get_seeds(study)]
        self.failed |= {(study, variant, record.seed) for record in records if record.status != "ok"}
        return np.array([statistic(record) if record.status == "ok" else np.nan for record in records], float)


class Check(NamedTuple):
    """A quantity that a claim puts between ``low`` and ``high``.

    :param lesson: The lesson's own figure, if it gives one.
    :param measure: Returns the measured value, with its interval.
    :param variants: The study and the name of each variant whose runs ``measure`` reads.
    """

    quantity: str
    lesson: str
    low: float
    high: float
    measure: Callable[[Evidence], Estimate]
    variants: Sequence[tuple[str, str]] = ()

    def format_range(self) -> str:
        if self.low == -inf or self.high == inf:
            return f"under {self.high:g}" if self.low == -inf else f"over {self.low:g}"
        return f"{self.low:g}" if self.low == self.high else f"{self.low:g} to {self.high:g}"

    def get_verdict(self, estimate: Estimate) -> str:
        """It holds if the whole interval is in the range, fails if none of it is, and is otherwise undecided."""
        touches_exclusive_bound = (self.high == inf and estimate.low == self.low) or (
            self.low == -inf and estimate.high == self.high
        )
        if self.low <= estimate.low and estimate.high <= self.high and not touches_exclusive_bound:
            return "holds"
        return "fails" if estimate.high < self.low or estimate.low > self.high else "undecided"


class Claim(NamedTuple):
    """A statement of a lesson, and the checks that test it."""

    name: str
    statement: str
    checks: Sequence[Check]


class Outcome(NamedTuple):
    """A tested claim, with the estimate for each of its checks."""

    claim: Claim
    estimates: list[Estimate]

    @property
    def verdict(self) -> str:
        """The claim holds if every check does, and fails if any does."""
        verdicts = set(map(Check.get_verdict, self.claim.checks, self.estimates, strict=True))
        return "fails" if "fails" in verdicts else "undecided" if "undecided" in verdicts else "holds"


def check_claims(
    claims: list[Claim], directory: Path, seed_count: int, n_jobs: int = -1, progress: bool = True
) -> tuple[list[Outcome], list[tuple[str, str, int]]]:
    """Train the runs that ``claims`` need and ``directory`` lacks. Return the outcomes, and ``Evidence.failed``."""
    evidence = Evidence(directory, check_integer("seeds", seed_count))
    required = {variant for claim in claims for check in claim.checks for variant in check.variants}
    for study, (recipe, extra_variants) in STUDIES.items():
        known_variants = VARIANTS | extra_variants
        if variants := {name: changes for name, changes in known_variants.items() if (study, name) in required}:
            plan = make_plan(Request(recipe, variants, evidence.get_seeds(study)), directory / study)
            plan.command = f"dqn-lessons check --seeds {seed_count}"
            run_plan(plan, directory / study, Workers(n_jobs, progress=progress))
    outcomes = [Outcome(claim, [check.measure(evidence) for check in claim.checks]) for claim in claims]
    return outcomes, sorted(evidence.failed)
