"""Time each command and public function as a user calls it, on a small input and on one ten times as large.

python benchmarks/commands.py [sizes | whole_jobs | notebooks]

Each runs in a process of its own, so the seconds include starting up. Run nothing else meanwhile.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

BIN, EXAMPLES = Path(sys.executable).parent, Path(__file__).resolve().parent.parent / "examples"


def measure_command(command: str, **environment: str) -> tuple[float, float]:
    """Return the seconds, and the peak megabytes of the largest process."""
    program, *words = shlex.split(command)
    start = time.perf_counter()
    process = subprocess.Popen(
        [BIN / program, *words], env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {command}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def make_python_command(code: str) -> str:
    return f"python -c {shlex.quote(f'import sb3_dqn_lessons as lessons; {code}')}"


def print_row(name: str, template: str, *sizes: int) -> None:
    cells = ["{:.1f} s, {:.0f} MB".format(*measure_command(template.replace("@", str(size)))) for size in sizes or [0]]
    print(f"| {name} |", " | ".join(cells), "|", flush=True)


def print_sizes() -> None:
    for n in 100_000, 1_000_000:
        rows = np.column_stack([np.random.default_rng(0).normal(100, 20, n), np.full(n, 100), np.arange(n)])
        np.savetxt(f"{n}.monitor.csv", rows, "%.2f,%d,%d", header='#{"t_start": 0}\nr,l,t', comments="")
        names = "rollout/ep_rew_mean,rollout/ep_len_mean,time/total_timesteps"
        np.savetxt(f"{n}.progress.csv", rows * [1, 1, 100], "%.2f,%d,%d", header=names, comments="")
    shutil.copy(EXAMPLES / "own_idea.py", ".")
    callbacks = "import sb3_dqn_lessons.callbacks as c"
    print_row("`--help`", "dqn-lessons --help")
    print_row("Importing SB3, for comparison", "python -c 'import stable_baselines3'")
    print_row("Importing the callbacks", make_python_command(callbacks))
    print_row("Lesson 1's `learn`, 20,000 steps", make_python_command("lessons.make_model().learn(@)"), 20_000, 200_000)
    for name, steps, options in (
        ("on Acrobot with `layer-norm`", 10_000, "plain --env Acrobot-v1 --variant layer-norm"),
        ("with a target of your own", 10_000, "plain --algorithm own_idea:Munchausen"),
        ("of `steady` on masked Taxi", 3_000, "steady --env Taxi-v4 --set masked=true"),
        ("with PPO", 2_048, "plain --algorithm PPO"),
    ):
        command = f"dqn-lessons train {options} --set total_timesteps=@ --out {tempfile.mkdtemp(dir='.')}/run@"
        print_row(f"`train` {name}, {steps:,} steps", command, steps, 10 * steps)
    study = "dqn-lessons study --env FrozenLake-v1 --set total_episodes=100 --until-decided --seeds @ --out study@"
    print_row("`study --until-decided` on FrozenLake, 40 short runs", study, 10, 100)
    print_row("`report` of that", "dqn-lessons report study@", 10, 100)
    print_row("`wobble` of a Monitor file, 100,000 rows", "dqn-lessons wobble @.monitor.csv", 100_000, 1_000_000)
    print_row("`wobble` of a progress.csv, 100,000 rows", "dqn-lessons wobble @.progress.csv", 100_000, 1_000_000)
    measure_command(
        make_python_command(
            "[lessons.make_model(net_arch=[n, n], layer_norm=True).save(f'net{n}') for n in (128, 400)]"
        )
    )
    print_row("`export`, 17,000 weights", "dqn-lessons export net@.zip", 128, 400)
    print_row("`demo` of that", "dqn-lessons demo net@.zip", 128, 400)
    check = "lessons.check_agent(lessons.LessonDQN, policy_kwargs={'net_arch': [@]})"
    print_row("`check_agent`, 32 hidden units", make_python_command(check), 32, 320)
    evaluate = f"{callbacks}; c.evaluate(lessons.LessonDQN('MlpPolicy', 'MountainCar-v0'), 'MountainCar-v0', @)"
    print_row("`evaluate` on MountainCar, 100 episodes", make_python_command(evaluate), 100, 1_000)
    audit = "import sb3_dqn_lessons.wrappers as w; w.audit_time_limit('Acrobot-v1', @)"
    print_row("`audit_time_limit` on Acrobot, 30 episodes", make_python_command(audit), 30, 300)


def print_whole_jobs() -> None:
    command, cache = make_python_command("lessons.make_model().learn(600)"), tempfile.mkdtemp(dir=".")
    first, second = (measure_command(command, NUMBA_CACHE_DIR=cache)[0] for _ in range(2))
    print(f"| Compiling, once per install | {first - second:.0f} s |", flush=True)
    print_row("`examples/train_cartpole.py`", f"python {shlex.quote(str(EXAMPLES / 'train_cartpole.py'))}")
    print_row("`demo`, which trains four agents", "dqn-lessons demo")
    print_row("Lesson 1's four variants on 5 seeds, with the report", "dqn-lessons study --seeds 5 --out two")
    print_row("The same on one worker", "dqn-lessons study --seeds 5 --jobs 1 --out one")


def print_notebooks() -> None:
    shutil.copytree(EXAMPLES / "notebooks", "notebooks", ignore=shutil.ignore_patterns("runs"))
    for path in sorted(Path("notebooks").glob("*.ipynb")):
        seconds, _ = measure_command(f"jupyter execute {path}", PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}")
        print(f"| Notebook {path.name[0]}, every cell | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for part in print_sizes, print_whole_jobs, print_notebooks:
            if sys.argv[1:] in ([], [part.__name__.removeprefix("print_")]):
                part()
