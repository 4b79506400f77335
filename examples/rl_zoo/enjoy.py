"""RL Zoo's own script for watching an agent, with LessonDQN added. It needs `pip install rl_zoo3 requests`.

python examples/rl_zoo/enjoy.py --algo lesson_dqn --env CartPole-v1 --folder logs
"""

from rl_zoo3.enjoy import enjoy
from rl_zoo3.utils import ALGOS

from sb3_dqn_lessons import LessonDQN

ALGOS["lesson_dqn"] = LessonDQN

if __name__ == "__main__":
    enjoy()
