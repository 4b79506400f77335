import importlib
import inspect
import os
import runpy
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

DIRECTORY = Path(__file__).parent.parent / "examples/notebooks"
NOTEBOOKS = [nbformat.read(path, 4) for path in sorted(DIRECTORY.glob("*.ipynb"))]
SMALL_BUDGET = """
SEEDS, IDEA_SEEDS, STEPS, STUDY = 2, 2, 300, {"n_jobs": 1, "report": False, "progress": False}
LESSON = {"total_episodes": 12, "learning_starts": 100, "n_final_episodes": 1}
PIXELS = {"total_timesteps": 160, "learning_starts": 96, "n_final_episodes": 1, "n_eval_episodes": 1}
"""


def has_tag(cell, tag):
    return tag in cell.metadata.get("tags", ())


def get_function_name(cell):
    return cell.source.removeprefix("def ").partition("(")[0]


EXERCISES = {
    get_function_name(cell): cell.source
    for notebook in NOTEBOOKS
    for cell in notebook.cells
    if has_tag(cell, "exercise")
}


@pytest.fixture
def course(monkeypatch):
    monkeypatch.syspath_prepend(DIRECTORY)
    return importlib.import_module("checks").check, importlib.import_module("solutions")


def test_the_notebooks_run_with_their_solutions(course, tmp_path, monkeypatch):
    cells = []
    for notebook in NOTEBOOKS:  # One kernel for all, which clears each notebook's names before the next.
        cells.append(nbformat.v4.new_code_cell(f"%reset -f\nimport sys\nsys.path.append({str(DIRECTORY)!r})"))
        for cell in [cell for cell in notebook.cells if cell.cell_type == "code"]:
            assert not cell.outputs
            solved = (
                inspect.getsource(getattr(course[1], get_function_name(cell)))
                if has_tag(cell, "exercise")
                else cell.source
            )
            cells.append(nbformat.v4.new_code_cell(SMALL_BUDGET if has_tag(cell, "budget") else solved))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    NotebookClient(nbformat.v4.new_notebook(cells=cells), resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in cells for output in cell.outputs]
    printed = "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
    assert printed.count("Passed: ") == len(EXERCISES) == 12
    assert printed.count("learned the right values") == 3
    assert "Hidden limit: 30" in printed
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 8
    assert sum("<img" in output.get("data", {}).get("text/html", "") for output in outputs) == 5
    assert "56.4 GB" in printed and " 7.5 GB" in printed


@pytest.mark.parametrize("name", EXERCISES)
def test_an_unsolved_exercise_fails_its_check_and_the_student_can_continue(name, course, capsys):
    exec(EXERCISES[name], names := {})
    check, solutions = course
    assert check(names[name]) is getattr(solutions, name)
    assert capsys.readouterr().out.startswith("Not yet")


@pytest.mark.parametrize(
    ("name", "original", "replacement", "expected"),
    [
        ("epsilon_greedy", "rng.random(n_rows)", "rng.random()", "each row separately"),
        ("epsilon_greedy", "rng.integers(n_actions,", "rng.integers(2,", "should have the probabilities"),
        ("epsilon_greedy", "rng.integers(n_actions,", "rng.integers(3,", "should have the probabilities"),
        ("epsilon_greedy", "< epsilon", "> epsilon", "comparison with epsilon"),
        ("epsilon_greedy", "rng.integers(", "np.random.randint(", "from `rng`"),
        ("epsilon_greedy", "argmax(axis=1)", "argmax(axis=0)", "axis=1"),
        ("epsilon_greedy", "q.argmax(axis=1))", "q.argmax(axis=1)).tolist()", "Passed"),
        ("td_targets", "np.where(terminated, 0,", "np.where(False, 0,", "Nothing follows"),
        ("td_targets", "max(axis=1)", "max()", "each row by itself"),
        ("td_targets", "max(axis=1)", "max(axis=0)", "max(axis=0))`, raised ValueError"),
        ("td_targets", "+ gamma *", "+ (1 - gamma) *", "the result should be"),
        ("td_targets", "+ gamma *", "+ 0.5 *", "the result should be"),
        ("td_targets", "np.where(terminated, 0,", "(1 - terminated) * (", "Passed"),
        ("td_targets", "axis=1))", "axis=1)).astype(np.float32)", "Passed"),
        ("replay_indices", "integers(n_stored,", "integers(n_stored - 1,", "as likely as any other"),
        ("replay_indices", "integers(n_stored,", "integers(n_stored + 1,", "from 0 to 99"),
        (
            "replay_indices",
            "rng.integers(n_stored, size=size)",
            "rng.integers(n_stored - size) + np.arange(size)",
            "runs",
        ),
        ("replay_indices", "integers(n_stored,", "choice(n_stored, replace=False,", "Passed"),
        ("replay_indices", "size=size)", "size=size).tolist()", "Passed"),
        ("pretend_study", "n_seeds)", "n_seeds, replace=False)", "with replacement"),
        ("pretend_study", "rng.choice(baseline_scores, n_seeds)", "baseline_scores", "from each"),
        ("pretend_study", "rng.choice(", "np.random.choice(", "from `rng`"),
        ("pretend_study", ".mean()", ".sum() / n_seeds", "Passed"),
        ("double_targets", "online_q.argmax", "target_q.argmax", "the plain target"),
        ("double_targets", "0, target_q[", "0, online_q[", "only selects"),
        ("double_targets", "online_q.argmax", "target_q.argmin", "the result should be"),
        ("double_targets", "np.arange(len(actions))", "range(len(rewards))", "Passed"),
        ("mistaken_flags", "terminated or truncated", "terminated", "terminated=False, truncated=True"),
        ("mistaken_flags", "terminated or truncated", "terminated != truncated", "terminated=True, truncated=True"),
        ("mistaken_flags", "terminated or truncated, False", "[max(terminated, truncated), False]", "Passed"),
        ("hidden_limit", " & terminated", "", "reported correctly"),
        ("hidden_limit", ">= 5", "== 5", "the result should be"),
        ("hidden_limit", "int(longest) if", "longest if", "Passed"),
        ("repaired_flags", ">= limit", "> limit", "steps=200, limit=200"),
        ("repaired_flags", ">= limit", ">= 200", "steps=30, limit=30"),
        ("repaired_flags", ">= limit", "== limit and terminated", "Passed"),
        ("layer_norm", "axis=1", "axis=0", "BatchNorm"),
        ("layer_norm", " + 1e-5)", ")", "no variance"),
        (
            "layer_norm",
            "np.sqrt(x.var(axis=1, keepdims=True) +",
            "(x.std(axis=1, keepdims=True) +",
            "inside the square",
        ),
        ("layer_norm", "axis=1", "axis=-1", "Passed"),
        ("softmax_actions", "/ temperature", "* temperature", "should have the probabilities"),
        ("softmax_actions", " - q.max(axis=1, keepdims=True)", "", "overflows"),
        ("softmax_actions", "q.max(axis=1, keepdims=True)", "q.max()", "each row's own maximum"),
        (
            "softmax_actions",
            "return (",
            "return (q / temperature + rng.gumbel(size=q.shape)).argmax(1) #",
            "Passed",
        ),
        ("append_frame", "frame[None]", "frame", "lacks an axis"),
        ("append_frame", "np.concatenate([stack[1:], frame[None]])", "[stack[1:], frame]", "shape of its result"),
        ("append_frame", "stack[1:]", "stack", "keep its length"),
        ("append_frame", "stack[1:]", "stack[:-1]", "not the newest"),
        ("append_frame", "stack[1:]", "stack[-3:]", "the result should be"),
        ("append_frame", "return ", "stack[:] = [*stack[1:], frame]; return stack #", "unchanged"),
        ("append_frame", "return ", "return [*stack[1:], frame] #", "Passed"),
        ("rebuild_stack", "np.maximum(", "np.add(", "wraps around"),
        ("rebuild_stack", " + 1", "", "frames[index] itself"),
        ("rebuild_stack", "- stack_size + 1", "- 3", "the result should be"),
        ("rebuild_stack", "return ", "return ([frames[0]] * 9 + [*frames[: index + 1]])[-stack_size:] #", "Passed"),
    ],
)
def test_a_check_names_the_mistake_and_passes_any_right_answer(
    name, original, replacement, expected, course, capsys, tmp_path
):
    check, solutions = course
    source = inspect.getsource(getattr(solutions, name))
    assert original in source
    (path := tmp_path / "answer.py").write_text(source.replace(original, replacement))
    check(runpy.run_path(str(path), {"np": np})[name])
    printed = capsys.readouterr().out
    assert expected in printed and printed.startswith("Passed") == (expected == "Passed")
