"""A task whose scores are known, and helpers for the tests of runs and studies."""

import gymnasium as gym
import numpy as np

TINY = {"total_episodes": 4, "n_final_episodes": 1, "n_eval_episodes": 1, "score_episodes": 2, "buffer_size": 100}
QUIET = {"n_jobs": 1, "progress": False, "report": False}


class ConstantRewardEnv(gym.Env):
    """Pays ``reward`` at each of ``length`` steps, whatever the action."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, reward=1.0, length=2):
        self._reward, self._length = reward, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([0]), self._reward, self.t == self._length, False, {}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def get_results(study):
    return study.runs.drop(columns="seconds")


def get_record_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("runs/*/seed-*.json")}
