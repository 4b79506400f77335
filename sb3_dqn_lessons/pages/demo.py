"""The CartPole page: one offline HTML file in which a network, a random policy or the reader pushes the cart."""

import os
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback

from ..callbacks import evaluate
from ..callbacks.support.files import write_text
from ..callbacks.support.inspection import AnyEnv, get_attributes, has_attribute
from ..experiments.export import describe_mlp, load_dqn
from ..experiments.files import check_output
from ..experiments.logs.reading import read_curve
from ..experiments.model_files import FilePath, ModelSource, find_model_file, find_run_directory
from ..experiments.runs.eval_env import make_eval_env
from ..experiments.runs.training import Run, train
from ..exported import ExportedPolicy
from . import render_template

EPISODES_PER_SNAPSHOT, SCORE_EPISODE_COUNT, MAX_CURVE_POINTS, MAX_ATTEMPTS = 20, 20, 400, 10
DEFAULT_TIME_LIMIT = 500
# The keys are the values of `replay` and `target_network`.
VARIANTS = {(True, True): "full", (True, False): "no-target", (False, True): "no-replay", (False, False): "neither"}
EXTRA_SWITCHES = "double", "dueling", "prioritized", "distributional", "layer_norm"


@dataclass(frozen=True)
class Reference:
    """A variant's results in ``dqn-lessons study lesson1 --seeds 100``.

    :param score_quartiles: The lower and upper quartile of the runs' ``score``.
    :param last_score_quartiles: Those of their ``last_score``.
    :param seed: The seed whose two scores rank nearest to the medians.
    """

    mean: float
    score_quartiles: tuple[float, float]
    last_score_quartiles: tuple[float, float]
    seed: int

    def compute_distance(self, run: Run) -> float:
        """Return how far the run's scores lie outside the quartiles; 0 for a typical run."""
        pairs = (run.score, self.score_quartiles), (run.last_score, self.last_score_quartiles)
        return sum(max(low - score, score - high, 0) for score, (low, high) in pairs)


REFERENCES = {
    "full": Reference(182, (175, 198), (198, 200), 43),
    "no-target": Reference(111, (64, 169), (12, 197), 85),
    "no-replay": Reference(115, (79, 157), (74, 200), 75),
    "neither": Reference(128, (92, 164), (77, 196), 22),
}


class Network(NamedTuple):
    """An exported network, after ``step`` steps of training."""

    name: str
    step: int
    policy: dict[str, Any]


class Agent(NamedTuple):
    """One training run. ``curve`` has the final step and the return of each episode, if they were stored."""

    variant: str
    gamma: float
    time_limit: int
    networks: list[Network]
    curve: list[tuple[int, float]]


class _SnapshotCallback(BaseCallback):
    """Export the network before training, and after every ``EPISODES_PER_SNAPSHOT`` episodes."""

    read_only = True

    def _on_training_start(self) -> None:
        self.networks: list[Network] = []
        self._episode_count = 0
        self._add_snapshot()

    def _on_step(self) -> bool:
        if self.locals["dones"][0]:
            self._episode_count += 1
            if self._episode_count % EPISODES_PER_SNAPSHOT == 0:
                self._add_snapshot()
        return True

    def _add_snapshot(self) -> None:
        policy = describe_mlp(cast(DQN, self.model), {})
        self.networks.append(Network(f"Episode {self._episode_count}", self.model.num_timesteps, policy))


def write_demo(
    model: ModelSource | None,
    out: str | os.PathLike[str],
    vec_normalize: FilePath | None = None,
    *,
    progress: bool = False,
) -> None:
    """Write the page to ``out``.

    :param model: A DQN, its file, or a run's directory, whose best and last networks the page then offers. None trains
        a typical run of each of lesson 1's four variants, and offers its snapshots.
    :param vec_normalize: As in :func:`export_policy`.
    :param progress: Show a progress bar while training.
    """
    if Path(out).suffix not in (".html", ".htm"):
        raise ValueError(f"out={str(out)!r} must end in .html.")
    if model is None and vec_normalize is not None:
        raise ValueError(f"vec_normalize={str(vec_normalize)!r} requires a model.")
    check_output(out, "demo")
    if model is None:
        agents, runs = zip(*(train_typical_agent(variant, progress) for variant in REFERENCES), strict=True)
        rows = [(run, REFERENCES[agent.variant]) for agent, run in zip(agents, runs, strict=True)]
    else:
        agents, rows = (load_stored_agent(model, vec_normalize),), []
    payload = [_serialize_agent(agent) for agent in agents]
    write_text(
        out, render_template("demo.html", agents=payload, lesson_runs=rows, score_episode_count=SCORE_EPISODE_COUNT)
    )


def train_typical_agent(variant: str, progress: bool) -> tuple[Agent, Run]:
    """Train a variant of lesson 1 until a run is typical, or else return the nearest of ``MAX_ATTEMPTS`` runs.

    On a CPU that rounds differently, the reference seed gives an unrelated run.
    """
    reference, attempts = REFERENCES[variant], []
    for seed in range(reference.seed, reference.seed + MAX_ATTEMPTS):
        snapshots = _SnapshotCallback()
        run = train("lesson1", variant, seed, callback=snapshots, progress=progress)
        attempts.append((run, snapshots.networks))
        if reference.compute_distance(run) == 0:
            break
    run, networks = min(attempts, key=lambda attempt: reference.compute_distance(attempt[0]))
    curve = list(zip(run.ends.tolist(), run.returns.tolist(), strict=True))
    return Agent(variant, run.model.gamma, run.recipe.max_episode_steps or DEFAULT_TIME_LIMIT, networks, curve), run


def load_stored_agent(source: ModelSource, vec_normalize: FilePath | None) -> Agent:
    """Return the agent in a model, its file or a run's directory."""
    sources: dict[str, ModelSource] = {"Trained": source}
    curve = []
    if isinstance(source, str | os.PathLike) and (directory := Path(source).expanduser()).is_dir():
        files = {name: directory / f"{name.lower()}_model.zip" for name in ("Best", "Last")}
        sources = {name: path for name, path in files.items() if path.is_file()} or sources
        with suppress(ValueError, OSError):  # The page omits a curve that is missing or empty.
            episodes = read_curve(directory / "episodes.csv" if (directory / "episodes.csv").is_file() else directory)
            if episodes.unit == "episode":
                curve = list(zip(episodes.timesteps.tolist(), episodes.values.tolist(), strict=True))
    networks = []
    for name, network_source in sources.items():
        model, scalings = load_dqn(network_source, vec_normalize)
        if model.observation_space.shape != (4,) or model.action_space != gym.spaces.Discrete(2):
            n_inputs, n_actions = map(gym.spaces.flatdim, (model.observation_space, model.action_space))
            raise ValueError(
                f"model={str(source)!r} has {n_inputs} inputs and {n_actions} actions, and the demo requires "
                "CartPole's 4 and 2. Train on CartPole-v1, or use `dqn-lessons record`."
            )
        networks.append(Network(name, model.num_timesteps, describe_mlp(model, scalings)))
    if len(networks) == 2 and networks[0].policy == networks[1].policy:
        networks = [Network("Best and last", networks[1].step, networks[1].policy)]
    return Agent(_describe_variant(model), model.gamma, _get_time_limit(model, network_source), networks, curve)


def _serialize_agent(agent: Agent) -> dict[str, Any]:
    """Return the page's data, with a downsampled curve, and each network's greedy score and value of the zero state."""
    make_env = partial(gym.make, "CartPole-v1", agent.time_limit, disable_env_checker=True)
    networks = []
    for network in agent.networks:
        policy = ExportedPolicy(network.policy)  # The score is that of the weights on the page.
        predictor = SimpleNamespace(predict=lambda batch, *_, policy=policy, **__: (policy.actions(batch), None))
        score = evaluate(predictor, make_env, SCORE_EPISODE_COUNT, max_envs=SCORE_EPISODE_COUNT).mean()
        value = policy.q_values(np.zeros((1, 4))).max()
        networks.append(network._asdict() | {"score": float(score), "value": float(value)})
    groups = np.array_split(np.array(agent.curve), min(len(agent.curve), MAX_CURVE_POINTS)) if agent.curve else []
    curve = [(int(group[-1, 0]), round(float(group[:, 1].mean()), 1)) for group in groups]
    return agent._asdict() | {"networks": networks, "curve": curve}


def _describe_variant(model: DQN) -> str:
    """Name the model by its switches. SB3's own DQN has both of lesson 1's tricks, and none of the others."""
    tricks = VARIANTS[bool(getattr(model, "replay", True)), bool(getattr(model, "target_network", True))]
    extras = [name.replace("_", "-") for name in EXTRA_SWITCHES if getattr(model, name, False)]
    return "+".join([tricks, *extras]) if len(extras) < 3 else f"{tricks} with {len(extras)} more tricks"


def _get_time_limit(model: DQN, source: ModelSource) -> int:
    """Return the time limit of the training environment, or else estimate it from the last training episodes."""
    with ExitStack() as stack:
        env: AnyEnv | None = model.env
        if isinstance(source, str | os.PathLike) and (directory := find_run_directory(find_model_file(source))):
            with suppress(ValueError):  # The user's environment may not be restorable here.
                env = stack.enter_context(closing(make_eval_env(directory, eval_env=None)))
        if env is not None and has_attribute(env, "_max_episode_steps"):
            return int(get_attributes(env, "_max_episode_steps")[0])
    length_counts = Counter(int(episode["l"]) for episode in model.ep_info_buffer or ())
    longest = max(length_counts, default=0)
    is_truncated = length_counts[longest] >= 3 + 3 * length_counts[longest - 1] and longest >= 50
    return longest if is_truncated else max(longest, DEFAULT_TIME_LIMIT)
