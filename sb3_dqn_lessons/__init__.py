"""Two DQN lessons and their ablations, on Stable-Baselines3."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a checkout, callbacks/ and wrappers/ are beside this package and not inside it.
_checkout = Path(__file__).parent.parent
if (_checkout / "setup.cfg").is_file():
    __path__.append(str(_checkout))

# ruff: noqa: F401
if TYPE_CHECKING:
    from .agent.dqn import LessonDQN
    from .agent.frame_replay import FrameReplayBuffer
    from .agent.interfaces import Batch
    from .agent.pixel_network import PixelEncoder
    from .agent.variants import DoubleDQN, NaiveDQN, NoReplayDQN, NoTargetDQN, RainbowDQN
    from .atari import AtariVecEnv
    from .experiments.agent_check import check_agent
    from .experiments.export import export_policy
    from .experiments.logs.analysis import analyse_run
    from .experiments.models import make_model
    from .experiments.recipes import Recipe, get_recipe
    from .experiments.runs.eval_env import make_eval_env
    from .experiments.runs.training import Run, train
    from .experiments.statistics import compare
    from .experiments.studies.study import Study, load_study
    from .experiments.video import record_video
    from .pages.wobble_plot import plot_wobble
    from .studies import run_study

# Imported on first use, so that the callbacks and `--help` do not wait for Numba.
_NAMES_BY_MODULE = {
    "agent.dqn": ["LessonDQN"],
    "agent.frame_replay": ["FrameReplayBuffer"],
    "agent.interfaces": ["Batch"],
    "agent.pixel_network": ["PixelEncoder"],
    "agent.variants": ["DoubleDQN", "NaiveDQN", "NoReplayDQN", "NoTargetDQN", "RainbowDQN"],
    "atari": ["AtariVecEnv"],
    "experiments.agent_check": ["check_agent"],
    "experiments.export": ["export_policy"],
    "experiments.logs.analysis": ["analyse_run"],
    "experiments.models": ["make_model"],
    "experiments.recipes": ["Recipe", "get_recipe"],
    "experiments.runs.eval_env": ["make_eval_env"],
    "experiments.runs.training": ["Run", "train"],
    "experiments.statistics": ["compare"],
    "experiments.studies.study": ["Study", "load_study"],
    "experiments.video": ["record_video"],
    "pages.wobble_plot": ["plot_wobble"],
    "studies": ["run_study"],
}
__all__ = [name for names in _NAMES_BY_MODULE.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
