"""The ``dqn-lessons`` command. It parses and prints; each command imports its work, so that ``--help`` is quick."""

import ast
import os
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Train, compare and inspect DQN agents.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

_OPTIONS = {"seed", "seeds", "variant", "variants", "out", "recipe", "resume", "overwrite", "progress", "report"}
_OPTIONS |= {"baseline", "until_decided", "vary", "n_jobs", "scheduler", "worker_timeout", "stored_runs"}
_OPTIONS |= {"save_models", "reference_scores", "last", "vec_normalize"}
RecipeName = Annotated[str, Argument(help="lesson1, lesson2, steady, plain, rainbow, atari or pixels.")]
Env = Annotated[str | None, Option(help="A Gymnasium id or module:factory, instead of the recipe's task.")]
EvalEnv = Annotated[str | None, Option(help="The task that scores a run, if it is not the one trained on.")]
Algorithm = Annotated[str | None, Option(help="A name such as PPO, or module:Class. [default: LessonDQN]")]
Baseline = Annotated[str | None, Option(metavar="VARIANT", help="The variant to compare the others with.")]
SettingsOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Can be repeated.")
]
Jobs = Annotated[int, Option(help="Worker processes; -1 for one per core.")]
VecNormalizePath = Annotated[Path | None, Option(help="The saved VecNormalize that the model trained under, or none.")]
References = Annotated[
    list[str] | None,
    Option(metavar="TASK=LOW,HIGH", help="The scores that the aggregate across tasks maps to 0 and 1. One per task."),
]
ModelPath = Annotated[Path, Argument(help="A run's directory, for its best model, or a model's .zip file.")]
Last = Annotated[bool, Option("--last", help="Take the run's last model instead of its best.")]
EpisodeSeed = Annotated[int, Option(help="Episode i is reset with this seed + i.")]
ModelEnv = Annotated[str | None, Option(help="A Gymnasium id or module:factory. [default: the run's]")]
ModelRecipe = Annotated[str | None, Option(help="The recipe whose wrappers a model file needs, such as atari.")]
ModelAlgorithm = Annotated[str | None, Option(help="The model's class, as module:Class, if it overrides predict.")]


def _parse_value(text: str) -> Any:
    """Parse a number, a list or a boolean as Python or JSON writes it; anything else is a string."""
    literals = {"true": True, "false": False, "none": None, "null": None}
    with suppress(ValueError, SyntaxError):
        return _convert_integer(ast.literal_eval(text.strip()))
    return literals.get(text.strip().lower(), text.strip())


def _convert_integer(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and value > 1 else value  # 1e4 is an integer


def _parse_values(text: str) -> list[Any]:
    with suppress(ValueError, SyntaxError):
        return list(map(_convert_integer, ast.literal_eval(f"[{text}]")))
    return list(map(_parse_value, text.split(",")))


def _parse_pairs(option: str, items: list[str] | None) -> dict[str, str]:
    pairs = {}
    for item in items or []:
        key, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"{option} takes KEY=VALUE, such as buffer_size=500, got {item!r}.")
        if (key := key.strip().replace("-", "_")) in _OPTIONS:
            raise ValueError(f"{option} {item}: {key} is not a setting, and has a separate option. See --help.")
        pairs[key] = value
    return pairs


def _parse_overrides(settings: list[str] | None, **options: object) -> dict[str, Any]:
    overrides = {name: value for name, value in options.items() if value}
    return overrides | {key: _parse_value(text) for key, text in _parse_pairs("--set", settings).items()}


def _parse_references(items: list[str] | None) -> dict[str, tuple[float, float]] | None:
    references = {}
    for item in items or []:
        task, _, scores = item.rpartition("=")  # A task's name may contain "=".
        try:
            low, high = map(float, scores.split(","))
        except ValueError:
            raise ValueError(f"--reference takes TASK=LOW,HIGH, such as CartPole-v1=22,500, got {item!r}.") from None
        references[task] = low, high
    return references or None


@app.command()
def train(
    recipe: RecipeName = "lesson1",
    env: Env = None,
    eval_env: EvalEnv = None,
    algorithm: Algorithm = None,
    variant: Annotated[str, Option(help="full, no-target, no-replay, neither, double, a+b, ...")] = "full",
    seed: int = 0,
    out: Annotated[Path | None, Option(help="The run's directory. [default: runs/RECIPE-VARIANT-seedSEED]")] = None,
    settings: SettingsOption = None,
    resume: Annotated[bool, Option("--resume", help="Resume the run in that directory.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in that directory.")] = False,
) -> None:
    """Train one recipe on one seed."""
    overrides = _parse_overrides(settings, env=env, eval_env=eval_env, algorithm=algorithm)
    from .experiments.files import sanitize_file_name
    from .experiments.runs.training import train
    from .pages.run_summary import show_run

    out = out or Path("runs", sanitize_file_name(f"{recipe}-{variant}") + f"-seed{seed}")
    show_run(train(recipe, variant, seed, out, resume=resume, overwrite=overwrite, progress=True, **overrides))


@app.command()
def study(
    recipe: RecipeName = "lesson1",
    seeds: Annotated[int, Option(help="How many seeds for each variant.")] = 30,
    out: Annotated[Path | None, Option(help="The study's directory. [default: runs/RECIPE-study]")] = None,
    variants: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Variants, a+b, or algorithms. [default: full,no-target,no-replay,neither]"),
    ] = None,
    vary: Annotated[list[str] | None, Option(metavar="KEY=A,B", help="Sweep a setting. Can be repeated.")] = None,
    env: Env = None,
    eval_env: EvalEnv = None,
    algorithm: Algorithm = None,
    settings: SettingsOption = None,
    first_seed: int = 0,
    until_decided: Annotated[
        bool, Option("--until-decided", help="Stop each variant once its comparison is decided; --seeds is the limit.")
    ] = False,
    baseline: Baseline = None,
    reference: References = None,
    stored_runs: Annotated[
        Literal["verify", "retrain", "reuse"],
        Option(help="For stored runs of your code: stop if a rerun differs, retrain if it does, or skip the check."),
    ] = "verify",
    save_models: Annotated[bool, Option("--save-models", help="Keep each run's best network.")] = False,
    jobs: Jobs = -1,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")] = None,
    worker_timeout: Annotated[float, Option(metavar="SECONDS", help="Stop if Dask has no worker for this long.")] = 600,
) -> None:
    """Compare variants over many seeds. Repeat the command to finish or extend a study."""
    names = [name.strip() for group in variants for name in group.split(",")] if variants else None
    options = _parse_overrides(settings, env=env, eval_env=eval_env, algorithm=algorithm)
    options |= {"vary": {key: _parse_values(text) for key, text in _parse_pairs("--vary", vary).items()}}
    options |= {"until_decided": until_decided, "baseline": baseline, "reference_scores": _parse_references(reference)}
    options |= {"stored_runs": stored_runs, "save_models": save_models}
    options |= {"scheduler": scheduler, "worker_timeout": worker_timeout}
    from .pages.terminal import show_study
    from .studies import run_study

    seed_range, out = range(first_seed, first_seed + seeds), out or Path(f"runs/{recipe}-study")
    show_study(run_study(recipe, names, seed_range, out, jobs, **options))


@app.command()
def report(
    directory: Annotated[Path, Argument(help="A study's directory.")],
    baseline: Baseline = None,
    reference: References = None,
) -> None:
    """Rebuild a study's report from its stored results."""
    from .experiments.studies.study import load_study
    from .pages.report import write_report
    from .pages.terminal import show_study

    stored = load_study(directory, baseline, _parse_references(reference))
    write_report(stored)
    show_study(stored)


@app.command()
def check(
    claims: Annotated[list[str] | None, Argument(help="Claims by name. [default: all]")] = None,
    seeds: Annotated[int | None, Option(help="How many seeds. [default: 30]")] = None,
    few_seeds: Annotated[bool, Option("--quick", help="Use 4 seeds, which is too few to decide most claims.")] = False,
    list_only: Annotated[bool, Option("--list", help="State the tests and run nothing.")] = False,
    out: Annotated[Path, Option(help="A directory for the runs, which later calls reuse.")] = Path("runs/check"),
    jobs: Jobs = -1,
) -> None:
    """Test the lessons' claims."""
    from .experiments.claims.checking import check_claims
    from .experiments.claims.definitions import select_claims
    from .pages.terminal import show_claims, show_outcomes

    selected = select_claims([name for group in claims or [] for name in group.split(",")])
    show_claims(selected)
    if not list_only:
        seed_count = (4 if few_seeds else 30) if seeds is None else seeds
        show_outcomes(*check_claims(selected, out, seed_count, jobs), seed_count)


@app.command()
def wobble(
    path: Annotated[Path, Argument(help="A CSV table, an evaluations.npz, TensorBoard logs, or a run's directory.")],
    window: Annotated[int | None, Option(help="Values in the moving mean. [default: 25 episodes]")] = None,
    tag: Annotated[str | None, Option(help="The tag or column to read, or the tag of a TensorBoard download.")] = None,
    smoothing: Annotated[
        int | None, Option(metavar="N", help="Each logged value is a mean of the last N episodes; 1 if it is raw.")
    ] = None,
    merge: Annotated[bool, Option("--merge", help="The directory's Monitor files are all of one run.")] = False,
    plot: Annotated[Path | None, Option(help="Where to draw it. [default: wobble.png, unless --json]")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find the dips in a run that has already happened."""
    from .experiments.logs.analysis import analyse_run

    run = analyse_run(path, window, tag, smoothing=smoothing, merge=merge)
    print(run.to_json() if as_json else run)
    if plot := plot or (None if as_json else Path("wobble.png")):
        from .pages.wobble_plot import plot_wobble

        plot_wobble(run, plot)
        print(f"Plot: {plot}", file=sys.stderr)


@app.command()
def evaluate(
    model: ModelPath,
    episodes: Annotated[int, Option(help="The number of greedy episodes.")] = 100,
    seed: EpisodeSeed = 0,
    last: Last = False,
    env: ModelEnv = None,
    recipe: ModelRecipe = None,
    algorithm: ModelAlgorithm = None,
    settings: SettingsOption = None,
    vec_normalize: VecNormalizePath = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every episode.")] = False,
) -> None:
    """Score a trained agent: its mean return, with a 95% interval."""
    options = _parse_overrides(settings, last=last, recipe=recipe, algorithm=algorithm, vec_normalize=vec_normalize)
    from .experiments.evaluation import open_agent, score_agent

    # An environment's own output must not mix with the JSON.
    with redirect_stdout(sys.stderr), open_agent(model, env, **options) as agent:
        score = score_agent(*agent, episodes, seed, progress=True)
    print(score.to_json() if as_json else score)


@app.command()
def record(
    model: ModelPath,
    out: Annotated[Path, Option(help="A .gif or .mp4 file.")] = Path("agent.gif"),
    episodes: Annotated[int, Option(help="The number of greedy episodes.")] = 1,
    seed: EpisodeSeed = 0,
    max_steps: Annotated[int | None, Option(help="Stop each episode after this many steps.")] = None,
    fps: Annotated[float | None, Option(help="Frames per second. [default: the environment's]")] = None,
    last: Last = False,
    env: ModelEnv = None,
    recipe: ModelRecipe = None,
    algorithm: ModelAlgorithm = None,
    settings: SettingsOption = None,
    vec_normalize: VecNormalizePath = None,
) -> None:
    """Record a video of a trained agent, with a DQN's Q-values beside it."""
    options = _parse_overrides(settings, last=last, recipe=recipe, algorithm=algorithm, vec_normalize=vec_normalize)
    from .experiments.evaluation import open_agent
    from .experiments.video import record_video

    with open_agent(model, env, render_mode="rgb_array", **options) as agent:
        video = record_video(*agent, out, episodes, seed, max_steps=max_steps, fps=fps)
    for episode in video.episodes:
        print(f"Seed {episode.seed}: return {episode.episode_return:,.5g} in {episode.length:,} steps")
    print(f"Wrote {out}")


@app.command()
def export(
    model: ModelPath,
    out: Annotated[Path, Option(help="A .json file, for an MLP, or an .onnx file.")] = Path("policy.json"),
    vec_normalize: VecNormalizePath = None,
) -> None:
    """Export a DQN's Q-network as JSON or ONNX."""
    from .experiments.export import export_policy

    export_policy(model, out, vec_normalize)
    print(f"Wrote {out}")


@app.command()
def demo(
    model: Annotated[Path | None, Argument(help="A run's directory or a model's file. [default: lesson 1]")] = None,
    out: Path = Path("demo.html"),
    vec_normalize: VecNormalizePath = None,
) -> None:
    """Write a page on which a network, a random policy or you balance the pole."""
    from .pages.demo import write_demo

    write_demo(model, out, vec_normalize, progress=True)
    print(f"Open {out.resolve().as_uri()}")


def main() -> None:
    """Run the command, and show a rejection as one message without a traceback."""
    if os.getcwd() not in sys.path:  # Last, so that a file of the user's never shadows a library.
        sys.path.append(os.getcwd())
    try:
        app()
    except (ValueError, OSError, FloatingPointError, ModuleNotFoundError) as error:
        sys.exit(f"Error: {error}")
    except SystemExit as stop:
        if stop.code in (130, 143):  # Ctrl-C, SIGTERM
            print("Stopped. Repeat the command to continue; `train` needs --resume.", file=sys.stderr)
        raise
