import ast
import graphlib
import re
import shutil
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# A part may import itself and those of a lower rank.
RANKS = {
    "callbacks": 0,
    "wrappers": 0,
    "probes": 0,
    "exported": 0,
    "atari": 0,
    "agent": 1,
    "experiments": 2,
    "pages": 3,
}
RANKS |= {"studies": 4, "cli": 5}


def run_script(script, directory):
    return subprocess.run(
        [sys.executable, "-c", script], cwd=directory, check=True, capture_output=True, text=True
    ).stdout


def find_imports():
    """Return, for each module, the modules of the package that it imports, for types or inside functions too."""
    paths = {
        ".".join(part for part in path.relative_to(ROOT).with_suffix("").parts if part != "sb3_dqn_lessons"): path
        for directory in ("callbacks", "wrappers", "sb3_dqn_lessons")
        for path in (ROOT / directory).rglob("*.py")
    }
    del paths["__init__"]  # It imports the public names on first use.
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                package = ".".join(["sb3_dqn_lessons", *module.split(".")[:-1]])
                parent = resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{parent}.{alias.name}" for alias in node.names]
            for name in (name.removeprefix("sb3_dqn_lessons.") for name in names if "sb3_dqn_lessons." in name):
                parent = name.rpartition(".")[0]
                candidates = name, f"{name}.__init__", parent, f"{parent}.__init__"
                imports[module].add(next(candidate for candidate in candidates if candidate in paths))
    return imports


def test_imports_follow_the_layers_without_cycles():
    imports = find_imports()
    crossings = {(module.split(".")[0], used.split(".")[0]) for module in imports for used in imports[module]}
    assert "agent.base" in imports["agent.dqn"]
    assert not {(user, used) for user, used in crossings if user != used and RANKS[used] >= RANKS[user]}
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError


def test_only_base_and_dqn_refer_to_the_model():
    agent = {module: used for module, used in find_imports().items() if module.startswith("agent.")}
    users = {module for module, used in agent.items() if used & {"agent.base", "agent.dqn"}}
    assert users == {"agent.dqn", "agent.variants"}
    for path in (ROOT / "sb3_dqn_lessons/agent").rglob("*.py"):
        assert not re.search(r"\bmodel\._[a-z]", path.read_text()) or path.name == "base.py", path


@pytest.mark.parametrize(
    ("directory", "forbidden"), [("callbacks", "numba joblib dask"), ("wrappers", "torch stable_baselines3")]
)
def test_directory_imports_when_copied_alone(directory, forbidden, tmp_path):
    shutil.copytree(ROOT / directory, tmp_path / "mine")
    loaded = run_script("import sys; sys.modules['sb3_dqn_lessons'] = None; import mine; print(*sys.modules)", tmp_path)
    assert not set(loaded.split()) & set(forbidden.split())


def test_cli_imports_no_numerical_library(tmp_path):
    loaded = run_script("import sys, sb3_dqn_lessons.cli; print(*sys.modules)", tmp_path)
    assert not set(loaded.split()) & {"torch", "numba", "numpy", "joblib"}


def test_study_preserves_the_callers_global_settings(tmp_path):
    script = """
import logging, os, matplotlib, scipy.linalg, threadpoolctl, torch
matplotlib.use("svg")
def settings():
    pools = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    threads = {name: value for name, value in os.environ.items() if "THREADS" in name}
    logs = logging.root.level, logging.root.handlers[:]
    return pools, (threads, torch.get_num_threads(), matplotlib.get_backend(), logs)
pools, rest = settings()
from sb3_dqn_lessons import run_study
run_study("lesson1", ["full"], 1, n_jobs=1, total_episodes=30)
assert settings()[1] == rest and settings()[0].items() >= pools.items(), (pools, rest, settings())
print("same")
"""
    assert run_script(script, tmp_path).strip() == "same"
