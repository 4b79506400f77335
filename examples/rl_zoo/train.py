"""RL Zoo's own training script, with LessonDQN as one more algorithm. It needs `pip install rl_zoo3`.

python examples/rl_zoo/train.py --algo lesson_dqn --env CartPole-v1 --conf-file examples/rl_zoo/lesson_dqn.yml
"""

from rl_zoo3.train import train
from rl_zoo3.utils import ALGOS

from sb3_dqn_lessons import LessonDQN

ALGOS["lesson_dqn"] = LessonDQN

if __name__ == "__main__":
    train()
