"""A study's results as tables of text, as CSV and as LaTeX."""

import math
import re

from ..experiments.studies.comparisons import Task
from ..experiments.studies.study import Study
from .formatting import describe_normalization, format_count, format_interval, format_seeds_needed, get_arm_labels
from .run_summary import format_number

type Table = list[list[str]]  # The first row is the header.

_STANDINGS = {"best": "best", "tied": "undecided", "behind": "behind"}
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # After a line break, these would be its arguments.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "'": r"\textquotesingle{}", "`": r"\textasciigrave{}"}
    | {'"': r"\texttt{\char34}"}
)


def make_ranking_table(study: Study, task: Task) -> Table:
    """Return a row per variant about its scores, the best first."""
    table = [["Variant", "Against the best", "Mean", "95% interval", "Median", "Runs", "Failed"]]
    for name, standing in task.ranking.items():
        row = study.summary.loc[name].to_dict()
        scores = format_number(row["mean"]), format_interval(row["low"], row["high"]), format_number(row["median"])
        verdict = "all failed" if row["failed"] == row["runs"] else _STANDINGS[standing]
        table.append([study.labels[name], verdict, *scores, str(row["runs"]), str(row["failed"])])
    if not math.isnan(task.collapse_below):
        table[0].append(f"Failed or under {format_number(task.collapse_below)}")
        for cells, name in zip(table[1:], task.ranking, strict=True):
            cells.append(f"{study.summary.collapsed[name]:.0%}")
    return table


def make_comparison_table(study: Study, task: Task, speed: bool = False) -> Table:
    """Return a row per comparison with the baseline, of the score or else of the area under the learning curve."""
    verdict_names = {"better": "faster", "worse": "slower"} if speed else {}
    table = [[f"Against {study.labels[task.baseline]}", "Speed" if speed else "Verdict", "Difference", "Interval"]]
    table[0] += ["P(better)", "Seeds", "Seeds to decide"]
    for name, (comparison, seed_count, *_) in (task.speed if speed else task.comparisons).items():
        difference, low, high, p_improvement, verdict, seeds_needed = comparison
        estimate = format_number(difference, True), format_interval(low, high, True), f"{p_improvement:.0%}"
        seeds = str(seed_count), "" if math.isnan(seeds_needed) else format_seeds_needed(seeds_needed)
        table.append([study.labels[name], verdict_names.get(verdict, verdict), *estimate, *seeds])
    return table


def make_training_table(study: Study, task: Task) -> Table:
    """Return a row per variant with the means of its finished runs."""
    table = [["Variant", "Area", "Wobble", "Best network", "Last network", "Steps", "Updates"]]
    for name in task.variants:
        row = study.summary.loc[name].to_dict()
        wobble = row["wobble"] if task.shares_training_task else math.nan
        scores = map(format_number, (row["area"], wobble, row["best_score"], row["last_score"]))
        table.append([study.labels[name], *scores, format_count(row["steps"]), format_count(row["updates"])])
    return table


def make_diagnosis_table(study: Study, task: Task) -> Table:
    """Return a row per variant whose values and forgetting were measured."""
    table = [["Variant", "Values ran away", "Median peak value", "Value bounds", "Forgot", "Median error ratio"]]
    for name, row in study.diagnosis[study.diagnosis.index.isin(task.variants)].iterrows():
        divergent_count = "-" if math.isnan(row.ceiling) else f"{row.runs_away:.0f} of {row.runs:.0f}"
        values = divergent_count, format_number(row.peak_value), format_interval(row.floor, row.ceiling)
        forgetting = f"{row.forgets:.0f} of {row.runs:.0f}", f"{row.forgetting:.1f}"
        table.append([study.labels[str(name)], *values, *forgetting])
    return table


def make_aggregate_table(study: Study) -> Table:
    """Return a row per variant with its interquartile mean across tasks, or only the header if there is one task."""
    table = [["Variant", "Interquartile mean", "95% interval", "Tasks", "Seeds per task"]]
    for arm, label in get_arm_labels(study).items() if len(study.reference_scores) > 1 else ():
        iqm, low, high, seed_count, task_count = study.aggregate.loc[arm].to_numpy(float)
        interval = "none" if math.isnan(low) else f"{low:.2f} to {high:.2f}"
        table.append([label, f"{iqm:.2f}", interval, format_count(task_count), format_count(seed_count)])
    return table


def make_tasks_table(study: Study) -> Table:
    """Return each variant's mean score and verdict on each task, and its mean rank."""
    cells: dict[str, dict[str, str]] = {}
    ranks: dict[str, list[float]] = {}
    for task in [task for task in study.tasks.values() if task.variants]:
        rows = study.summary.loc[list(task.ranking)].assign(rank=range(1, len(task.ranking) + 1))
        shared_ranks = rows.groupby(["mean", "failed"], dropna=False)["rank"].transform("mean")
        for name in task.variants:
            notes = [task.comparisons[name].comparison.verdict] if name in task.comparisons else []
            notes += ["baseline"] if task.comparisons and name == task.baseline else []
            notes += [f"{rows.failed[name]} failed"] if rows.failed[name] else []
            cell = format_number(rows["mean"][name]) + (f" ({', '.join(notes)})" if notes else "")
            cells.setdefault(study.labels[name], {})[task.name] = cell
            ranks.setdefault(study.labels[name], []).append(shared_ranks[name])
    table = [["Variant", "Mean rank", *study.tasks]]
    for label, cells_by_task in cells.items():
        mean_rank = f"{sum(ranks[label]) / len(study.tasks):.1f}" if len(ranks[label]) == len(study.tasks) else "-"
        table.append([label, mean_rank, *(cells_by_task.get(task_name, "-") for task_name in study.tasks)])
    return table


def make_runs_table(study: Study, task: Task) -> Table:
    table = [["Variant", "Seed", "Score", "Best network", "Last network", "Wobble", "Steps", "Failure"]]
    for run in study.runs[study.runs.task == task.name].to_dict("records"):
        scores = (format_number(run[column]) for column in ("score", "best_score", "last_score", "wobble"))
        failure = "" if run["status"] == "ok" else f"{run['status']}: {run['cause']}"
        table.append([study.labels[run["variant"]], str(run["seed"]), *scores, format_count(run["steps"]), failure])
    return table


def format_runs_csv(study: Study) -> str:
    """Return ``study.runs`` as CSV, in which a spreadsheet reads no name as a formula, a number or a date."""
    runs = study.runs.astype(dict.fromkeys(["dips", "episodes", "steps", "updates"], "Int64"))
    for column in "variant", "task", "cause":
        runs[column] = runs[column].map(_escape_spreadsheet_cell, na_action="ignore")
    text = runs.to_csv(index=False, lineterminator="\r\n")
    return text if text.isascii() else "\ufeff" + text  # Excel misreads UTF-8 without a byte order mark.


def format_summary_latex(study: Study) -> str:
    """Return a LaTeX table of each task's scores, and one of the aggregate across tasks. They need booktabs."""
    parts = []
    for task in [task for task in study.tasks.values() if task.variants]:
        table = [["Variant", "Mean", "95% interval", "Median", "Runs", "Failed", "Verdict"]]
        for name, (label, _, *cells) in zip(task.ranking, make_ranking_table(study, task)[1:], strict=True):
            verdict = task.comparisons[name].comparison.verdict if name in task.comparisons else "baseline"
            table.append([label, *cells[:5], verdict])
        caption = f"Scores on {task.name}, of the runs that finished. Verdicts are against the baseline"
        parts.append(_format_latex_table(table, caption + ", and count failed runs."))
    if len(aggregate := make_aggregate_table(study)) > 1:
        parts.append(_format_latex_table(aggregate, f"Scores across tasks. {describe_normalization(study)}"))
    return "\n".join(parts)


def _format_latex_table(table: Table, caption: str) -> str:
    rows = []
    for label, *cells in table:
        # Only the first cell is the user's text. In the others, a hyphen before a digit is a minus sign.
        numbers = (re.sub(r"-(?=\d)", "$-$", _escape_latex(cell)) for cell in cells)
        rows.append(" & ".join([_escape_latex(label), *numbers]) + r" \\")
    label_column = "l" if max(len(row[0]) for row in table) <= 20 else r"p{0.25\linewidth}"
    lines = [r"\begin{table}", r"\centering\small\setlength{\tabcolsep}{4pt}", rf"\caption{{{_escape_latex(caption)}}}"]
    lines += [rf"\begin{{tabular}}{{{label_column}{'r' * (len(table[0]) - 1)}}}", r"\toprule", rows[0], r"\midrule"]
    return "\n".join([*lines, *rows[1:], r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _escape_latex(text: str) -> str:
    """Return LaTeX that typesets ``text`` literally, on one line and without the ligatures of -- and ,,."""
    return re.sub(r"([-,])(?=\1)", r"\1{}", " ".join(text.split()).translate(_LATEX_ESCAPES))


def _escape_spreadsheet_cell(cell: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would convert."""
    months = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"
    word = cell.lower().rstrip("0123456789-/ ,.")
    is_date = word != cell.lower() and word[:3] in months and word.isalpha()
    return f"'{cell}" if not cell[:1].isalpha() or is_date or cell.lower() in ("true", "false") else cell
