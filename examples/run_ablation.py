"""Measure the effect of replay and of the target network, and how far five seeds can mislead.

    python examples/run_ablation.py --seeds 30

You can stop it at any time: the same command does only the runs that are missing.
"""

import argparse

from sb3_dqn_lessons import compare, run_study
from sb3_dqn_lessons.pages.terminal import show_study

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--seeds", type=int, default=30)
parser.add_argument("--until-decided", action="store_true", help="stop each variant once its comparison is decided")
parser.add_argument("--out", default="runs/ablation")
args = parser.parse_args()

# 1. Remove each trick in turn. A variant can also be your own: {"full": {}, "tiny": {"buffer_size": 500}}.
variants = ["full", "no-target", "no-replay", "neither"]
study = run_study("lesson1", variants, args.seeds, args.out, until_decided=args.until_decided)
show_study(study)

# 2. The lesson drew its conclusion from five seeds. Repeat its comparison on each group of five.
full, no_target = study.scores("full"), study.scores("no-target")
print("\nScore gained from the target network, five seeds at a time:")
for first in range(0, min(len(full), len(no_target)) - 4, 5):
    result = compare(full[first : first + 5], no_target[first : first + 5])
    print(f"  seeds {first:>3} to {first + 4:<3} {result.difference:+7.1f}  {result.verdict}")
