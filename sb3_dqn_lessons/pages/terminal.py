"""Print studies and claims."""

import math
import textwrap
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..experiments.shell_commands import format_command
from ..experiments.statistics import MIN_SEEDS_FOR_MEAN, MIN_SEEDS_WITH_TIES, Estimate
from . import formatting, tables
from .findings import list_findings

if TYPE_CHECKING:
    from ..experiments.claims.checking import Claim, Outcome
    from ..experiments.studies.study import Study

WIDTH = 100  # columns; a narrower terminal gets narrower tables
TASKS_PER_TABLE = 3
_WRAP_OPTIONS: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}


def _print_table(rows: tables.Table) -> None:
    """Print a table. To make it fit, the text on the left is wrapped first, and numbers stay on one line."""
    console = Console(markup=False, emoji=False, highlight=False)  # names are the user's text
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    widths = [max(len(row[index]) for row in rows) for index in range(len(rows[0]))]
    label_width = console.width - sum(width + 2 for width in widths[1:])
    for index, title in enumerate(rows[0]):
        no_wrap = index > 0 and label_width >= 12
        table.add_column(title, justify="right" if index else "left", overflow="fold", no_wrap=no_wrap)
    for row in rows[1:]:
        table.add_row(*row)
    console.print("", table, "", sep="\n")


def _print_sentences(*sentences: str, indent: str = "") -> None:
    for sentence in sentences:
        print(textwrap.fill(sentence, WIDTH, initial_indent=indent, subsequent_indent=f"{indent}  ", **_WRAP_OPTIONS))


def show_study(study: Study) -> None:
    """Print a study's tables and findings, and the paths of its report and logs."""
    _print_sentences(*formatting.describe_study(study))
    for task in [task for task in study.tasks.values() if task.variants]:
        if len(study.tasks) > 1:
            print(f"\n{task.name}")
        _print_table(tables.make_ranking_table(study, task))
        _print_table(tables.make_training_table(study, task))
        if task.comparisons:
            _print_table(tables.make_comparison_table(study, task))
    if len(study.tasks) > 1:
        print("\nAcross tasks")
        table = tables.make_tasks_table(study)
        for start in range(2, len(table[0]), TASKS_PER_TABLE):
            _print_table([row[:2] + row[start : start + TASKS_PER_TABLE] for row in table])
    if len(aggregate := tables.make_aggregate_table(study)) > 1:
        _print_table(aggregate)
        _print_sentences(formatting.describe_normalization(study))
    _print_sentences(*list_findings(study))
    print(f"\nReport: {study.directory / 'report.html'}")
    print(f"Curves: {format_command('tensorboard', '--logdir', study.directory / 'tensorboard')}")


def show_claims(claims: list[Claim]) -> None:
    _print_sentences(
        "A claim holds if each of our 95% intervals lies within its range, and fails if one lies wholly outside."
    )
    print()
    for claim in claims:
        _print_sentences(f"{claim.name}: {claim.statement}")
        _print_sentences(*(f"{check.quantity}: {check.format_range()}" for check in claim.checks), indent="    ")
    print(flush=True)


def _format_estimate(estimate: Estimate) -> str:
    value, low, high = (f"{round(float(bound), 3):.4g}" for bound in estimate)
    if math.isnan(estimate.low):
        return f"{value} (no interval)"
    return value if low == high else f"{value} ({low} to {high})"


def show_outcomes(outcomes: list[Outcome], failed: list[tuple[str, str, int]], seed_count: int) -> None:
    """Print each claim's verdict, with the lesson's values and the measured ones."""
    rows = [["Claim, verdict and quantities", "Lesson", "Range", f"Ours, {seed_count} seeds"]]
    for outcome in outcomes:
        rows.append([f"{outcome.claim.name}  {outcome.verdict}", "", "", ""])
        for check, estimate in zip(outcome.claim.checks, outcome.estimates, strict=True):
            rows.append([f"- {check.quantity}", check.lesson, check.format_range(), _format_estimate(estimate)])
    _print_table(rows)
    verdicts = [outcome.verdict for outcome in outcomes]
    print(f"{verdicts.count('holds')} hold, {verdicts.count('fails')} fail, {verdicts.count('undecided')} undecided.")
    if any(math.isnan(low) and not math.isnan(value) for outcome in outcomes for value, low, _ in outcome.estimates):
        _print_sentences(
            f"A valid interval needs {MIN_SEEDS_FOR_MEAN} seeds, and {MIN_SEEDS_WITH_TIES} where many runs "
            "share one score. Raise --seeds; stored runs are reused."
        )
    for study, variant, seed in failed:
        _print_sentences(f"Seed {seed} of {variant} in {study} failed, so the claims that need it are undecided.")
