"""Train a DQN on CartPole as the lessons do, and see what each trick is for.

python examples/train_cartpole.py
python examples/train_cartpole.py --variant no-replay
python examples/train_cartpole.py --recipe lesson2
"""

# The libraries are imported after the arguments are read, so that --help need not wait for torch.
# ruff: noqa: E402

import argparse
import itertools
import os
import shlex
import subprocess
import sys
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--recipe", default="lesson1", help="lesson1, lesson2, steady or rainbow")
parser.add_argument("--variant", default="full", help="full, no-target, no-replay, neither, double, timeout-bug, ...")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, help="a directory for the models and logs; by default a new one under runs/")
mode = parser.add_mutually_exclusive_group()
mode.add_argument("--overwrite", action="store_true", help="replace the run in that directory")
mode.add_argument("--resume", action="store_true", help="continue the run in that directory, after Ctrl-C")
args = parser.parse_args()


import gymnasium as gym
import numpy as np
import pandas as pd
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor

from sb3_dqn_lessons import LessonDQN, Recipe, get_recipe
from sb3_dqn_lessons.callbacks import BestModelCallback, DiagnosisCallback, WobbleCallback, evaluate
from sb3_dqn_lessons.wrappers import TruncationAsTermination

# 1. The settings of lesson 1. Edit them here. A variant changes a few, and --recipe chooses another lesson's.
LESSON1 = Recipe(
    env="CartPole-v1",
    max_episode_steps=200,
    total_episodes=300,
    net_arch=[64, 64],
    agent={
        "replay": True,  # Learn from random past transitions,
        "buffer_size": 10_000,
        "batch_size": 64,
        "learning_starts": 500,
        "train_freq": 1,
        "target_network": True,  # towards targets from a delayed copy of the network.
        "target_update_interval": 200,
        "gamma": 0.99,
        "loss": "mse",
        "learning_rate": 1e-3,
        "max_grad_norm": None,
        "he_init": True,
        "exploration_episodes": 95,  # Epsilon falls from 1 to 0.05 over these.
        "exploration_final_eps": 0.05,
    },
    eval_every_episodes=20,
    n_eval_episodes=5,
    score_episodes=50,
)
try:
    recipe = get_recipe(LESSON1 if args.recipe == "lesson1" else args.recipe, args.variant)
except ValueError as error:
    parser.error(str(error))
if recipe.env != "CartPole-v1" or recipe.algorithm is not LessonDQN:
    parser.error(f"--recipe {args.recipe} --variant {args.variant} is not LessonDQN on CartPole. Run dqn-lessons train")

name = f"runs/{args.recipe}-{args.variant}-seed{args.seed}"
names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
out = args.out or next(Path(name) for name in names if args.overwrite or args.resume or not Path(name).exists())
last_model, replay_buffer, monitor_file = out / "last_model.zip", out / "replay_buffer.pkl", out / "monitor.csv"
resume = args.resume and last_model.exists()
if (out / "run.json").exists():
    parser.error(f"--out {out} contains a run of dqn-lessons train. Resume or overwrite it with that command")
if not (resume or args.overwrite) and (last_model.exists() or monitor_file.exists()):
    parser.error(f"--out {out} already contains a run. Pass --resume, --overwrite or another --out")
if args.overwrite:
    for path in last_model, replay_buffer, *out.glob("tensorboard/events.out.tfevents.*"):
        path.unlink(missing_ok=True)
returns = pd.read_csv(monitor_file, skiprows=1)["r"].tolist() if resume else []


# 2. The environment. A timeout truncates an episode, and must not count as a termination. The timeout-bug
#    variant adds a wrapper that makes this mistake on purpose.
def make_env() -> gym.Env:
    return gym.make("CartPole-v1", max_episode_steps=recipe.max_episode_steps)


out.mkdir(parents=True, exist_ok=True)
env = TruncationAsTermination(make_env()) if recipe.timeout_bug else make_env()
env = Monitor(env, str(monitor_file), override_existing=not resume)

# 3. The agent. At each step it acts, mostly at random at first, and stores the transition. It then samples a batch of
#    past transitions and moves Q(s, a) towards r + gamma * max Q(s', .), which it reads from the target network.
if resume:
    model = LessonDQN.load(last_model, env)
    model.load_replay_buffer(replay_buffer)
else:
    model = LessonDQN("MlpPolicy", env, seed=args.seed, **recipe.get_agent_kwargs())
model.set_logger(configure(str(out / "tensorboard"), ["tensorboard"]))


# 4. The callbacks. The last three work with any SB3 model.
class EpisodeCallback(BaseCallback):
    """Log each episode, and stop at the lesson's number of episodes."""

    read_only = True  # It changes nothing in the model, so LessonDQN need not check for changes at each step.

    def _on_step(self) -> bool:
        if episode := self.locals["infos"][0].get("episode"):
            returns.append(episode["r"])
            self.logger.record("episode/return", episode["r"])
            self.logger.record("episode/length", episode["l"])
            if len(returns) % 25 == 0:
                print(f"Training: episode {len(returns)}, step {self.num_timesteps:,}", file=sys.stderr)
        return len(returns) != recipe.total_episodes


best = BestModelCallback(
    make_env,
    out,
    recipe.eval_freq,
    recipe.n_eval_episodes,
    eval_every_episodes=recipe.eval_every_episodes,
    n_final_episodes=recipe.n_final_episodes,
    seed=2**30 + args.seed * 1_000_003,  # Start states that training and other seeds do not use.
    max_envs=50,  # Copies of CartPole share nothing, so they can run as one batch.
)
wobble = WobbleCallback(earlier_returns=returns)
diagnosis = DiagnosisCallback()

# 5. Learn.
budget = recipe.total_timesteps or (recipe.total_episodes or 0) * 500
steps = 0 if len(returns) == recipe.total_episodes else max(budget - model.num_timesteps, 0)
try:
    model.learn(steps, [EpisodeCallback(), best, wobble, diagnosis], log_interval=1, reset_num_timesteps=False)
except KeyboardInterrupt:
    print(f"Stopped. To continue, repeat the command with --out {out} --resume", file=sys.stderr)
    sys.exit(130)
finally:
    model.save_replay_buffer(replay_buffer)
    model.save(last_model)
    best.close()

# 6. Read the learning curve. Single episodes are noisy, so take them in blocks.
print(f"{args.recipe}, {args.variant}, seed {args.seed}: {model.num_timesteps:,} steps\n")
print("   episodes  mean return")
for start in range(0, len(returns), 25):
    block = np.array(returns[start : start + 25])
    bar = "#" * round(40 * block.mean() / max(returns))
    print(f"{start + 1:>5}-{start + len(block):<5} {block.mean():>8.1f}  {bar}")
if recipe.score_greedy:
    score = evaluate(model, make_env, recipe.score_episodes, seed=1000, max_envs=50).mean()
else:
    score = np.mean(returns[-recipe.score_episodes :])
print(f"\nScore: {score:.1f}")

# 7. Look for wobble. DQN computes its own targets, so a good policy can get worse again. Without a target
#    network its values diverge, and without replay it forgets.
print(f"\nWobble: {wobble.report}")
print(f"\n{diagnosis.diagnosis}")

# 8. That is why we keep the best network and not just the last. Its selection score is biased upward, so
#    both are evaluated on episodes that were not used for the selection.
last_score = evaluate(model, make_env, recipe.n_final_episodes, best.fresh_seed, max_envs=50).mean()
print(f"\nGreedy play on {recipe.n_final_episodes} fresh episodes:")
print(f"  best network {best.fresh_score:6.1f}  (from step {best.best_timestep:,}; {out / 'best_model.zip'})")
print(f"  last network {last_score:6.1f}")

# 9. One seed proves little. examples/run_ablation.py compares the variants on many.
command = [str(Path(sys.executable).with_name("tensorboard")), "--logdir", str(out)]
print("\nSee the curves: ", subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command))
