"""Use four of the callbacks with stock PPO and SAC. Nothing here needs this package's DQN."""

import tempfile
from pathlib import Path

import typer
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_dqn_lessons.callbacks import BestModelCallback, HealthCallback, ValueBiasCallback, WobbleCallback


def train_with_callbacks(model: BaseAlgorithm, env_id: str, steps: int, directory: Path) -> None:
    """Train ``model`` under the callbacks, and print their results."""
    print(f"\n{type(model).__name__} on {env_id}, {steps:,} steps")
    best = BestModelCallback(env_id, directory, eval_freq=2_000, verbose=1)
    wobble = WobbleCallback(window=10)
    bias = ValueBiasCallback(env_id)
    health = HealthCallback()

    model.learn(steps, callback=[best, wobble, bias, health])

    print(wobble.report)
    print(f"Predicted value minus the return obtained: {bias.last_bias:+.1f}")
    print(f"Health findings: {len(health.findings)}")


def main(ppo_steps: int = 20_000, sac_steps: int = 5_000, seed: int = 0, out: Path = Path("runs")) -> None:
    """Train PPO on CartPole and SAC on Pendulum, and save both in a new directory under OUT."""
    out.mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix="reuse-", dir=out))

    ppo = PPO("MlpPolicy", "CartPole-v1", seed=seed, device="cpu", tensorboard_log=str(directory))
    train_with_callbacks(ppo, "CartPole-v1", ppo_steps, directory / "ppo")

    policy_kwargs = {"net_arch": [64, 64]}
    sac = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=2e-3,
        policy_kwargs=policy_kwargs,
        seed=seed,
        tensorboard_log=str(directory),
    )
    train_with_callbacks(sac, "Pendulum-v1", sac_steps, directory / "sac")

    print(f"\nFor the curves: tensorboard --logdir {directory}")


if __name__ == "__main__":
    typer.run(main)
