"""LessonDQN: the four hooks, the update and the target update.

The equations are in :mod:`.rules`, and the machinery around them, such as the rollout and saving, in :mod:`.base`.
"""

from typing import Any, Literal

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.dqn.policies import DQNPolicy

from . import rules, torch_losses
from .base import BaseDQN
from .hook_validation import has_compiled_equivalent
from .interfaces import Batch, Scalar, UpdateResult
from .plan import ExecutionPlan


class LessonDQN(BaseDQN):
    """SB3's DQN, with each of its tricks as a switch and each of its ideas as a method that you can override.

    It takes all of DQN's arguments, with the same defaults, and:

    :param replay: Learn from random past transitions. If false, from the newest ones, in order.
    :param target_network: Take targets from a delayed copy of the network. If false, from the online one.
    :param double: Let the online network select the next action, and the target network evaluate it.
    :param munchausen: Add the log-probability of each action to its reward, and bootstrap from a soft maximum.
    :param loss: ``"huber"`` or ``"mse"``. A distributional model uses cross-entropy instead.
    :param exploration_steps: Lower epsilon over this many steps, in place of ``exploration_fraction``.
    :param exploration_episodes: Lower epsilon over this many episodes, in place of ``exploration_fraction``.
    :param count_based: For a ``Discrete`` observation, explore with the action least taken in that state.
    :param persistent: Repeat random actions for many steps, while single random actions find no reward signal.
    :param masked: Take only the actions that the environment's mask allows, and bootstrap only from those.
    :param he_init: Sample the initial weights from N(0, 2 / fan_in), with biases 0.
    :param small_output_init: Divide the output layer's initial weights by 100, so that all Q-values start near 0.
    :param layer_norm: Put a LayerNorm before each hidden activation.
    :param scale_inputs: Standardise the network's inputs by their statistics so far, or during the ``"warm-up"``.
    :param scale_rewards: Learn in units of a typical reward. Q-values stay in the environment's units.
    :param dueling: Split Q into a state's value and each action's advantage.
    :param prioritized: Replay transitions in proportion to their last error, to the power ``priority_alpha``.
    :param priority_alpha: 0 is uniform replay.
    :param priority_beta: The first exponent of the importance weights. It rises to 1 over the budget.
    :param distributional: Learn a distribution of returns over ``n_atoms`` values (C51).
    :param n_atoms: The size of that distribution.
    :param support: Its lowest and highest return. By default it grows to hold every return that the rewards allow.
    :param initial_n_steps: Start from this, and anneal to ``n_steps`` over the first three quarters of the budget.
    :param initial_gamma: Likewise for ``gamma``.
    :param engine: ``"compiled"``, ``"torch"``, or ``"auto"`` for whichever suits the network and its size.
    """

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | None,
        *args: Any,
        replay: bool = True,
        target_network: bool = True,
        double: bool = False,
        munchausen: bool = False,
        loss: str = "huber",
        exploration_steps: int | None = None,
        exploration_episodes: int | None = None,
        count_based: bool = False,
        persistent: bool = False,
        masked: bool = False,
        he_init: bool = False,
        small_output_init: bool = False,
        layer_norm: bool = False,
        scale_inputs: bool | Literal["warm-up"] = False,
        scale_rewards: bool = False,
        dueling: bool = False,
        prioritized: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: float = 0.4,
        distributional: bool = False,
        n_atoms: int = 51,
        support: tuple[float, float] | None = None,
        initial_n_steps: int | None = None,
        initial_gamma: float | None = None,
        engine: str = "auto",
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, env, *args, **kwargs)
        self.replay, self.target_network, self.double, self.loss = replay, target_network, double, loss
        self.exploration_steps, self.exploration_episodes = exploration_steps, exploration_episodes
        self.count_based, self.persistent = count_based, persistent
        self.masked, self.he_init, self.layer_norm = masked, he_init, layer_norm
        self.scale_inputs, self.scale_rewards, self.dueling = scale_inputs, scale_rewards, dueling
        self.prioritized, self.priority_alpha, self.priority_beta = prioritized, priority_alpha, priority_beta
        self.distributional, self.n_atoms, self.support, self.engine = distributional, n_atoms, support, engine
        self.munchausen, self.small_output_init = munchausen, small_output_init
        self.initial_n_steps, self.initial_gamma = initial_n_steps, initial_gamma
        if _init_setup_model:
            self._setup_model()

    # The four hooks. To change one, override it in a subclass, as docs/own-idea.md shows. For as long as one is
    # neither overridden nor edited, compiled code runs the same rules in its place.

    @has_compiled_equivalent
    def choose_actions(self, q: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Explore: return an action's index for each row of ``q``, which has the Q-values of each environment."""
        return rules.select_epsilon_greedy(q, self.exploration_rate, rng.random(len(q)))

    @has_compiled_equivalent
    def replay_indices(self, n_stored: int, size: int, rng: np.random.Generator) -> np.ndarray:
        """Replay: return which ``size`` of the ``n_stored`` transitions to learn from. 0 is the oldest."""
        if not self.replay:
            return np.arange(n_stored - size, n_stored)
        if self.prioritized and (priorities := self._get_plan().priorities):
            return priorities.sample_indices(size, rng)
        return rules.sample_uniform_indices(n_stored, rng.random(size))

    @has_compiled_equivalent
    def td_targets(self, batch: Batch[np.ndarray]) -> np.ndarray:
        """Bootstrap: return, for each transition, the number that the Q-value of its action should move towards."""
        next_q = self.q_values(batch.next_observations, target=True)
        selector_q_values = self.q_values(batch.next_observations) if self.double else next_q
        if self.munchausen:
            q, scale = self.q_values(batch.observations, target=True), float(self._get_reward_scale() or 1)
            bonuses, next_values = rules.compute_munchausen_terms(q, batch.actions, next_q, selector_q_values, scale)
            return rules.td_target(batch.rewards + bonuses, batch.discounts, next_values)
        return rules.td_target(batch.rewards, batch.discounts, rules.select_bootstrap_values(next_q, selector_q_values))

    @has_compiled_equivalent
    def compute_loss(self, q_values: th.Tensor, targets: th.Tensor, batch: Batch[th.Tensor]) -> th.Tensor:
        """Learn: return a loss for each transition. ``q_values`` has a column per action, and a gradient."""
        estimates = torch_losses.select_actions(q_values, batch.actions)
        return torch_losses.compute_value_loss(estimates, targets, self.loss, self._get_reward_scale())

    # The update.

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make ``gradient_steps`` updates, each on ``batch_size`` transitions."""
        if gradient_steps < 1 or not self._prepare_updates(batch_size):
            return
        total_loss: Scalar = 0.0
        total_q: Scalar = 0.0
        for step in range(1, gradient_steps + 1):
            plan = self._get_plan()
            run_update = self._run_fused_update if plan.fused else self._run_update
            loss, mean_q, errors = run_update(plan, batch_size, step / gradient_steps)
            self._finish_update(plan, loss, errors)
            total_loss, total_q = total_loss + loss, total_q + mean_q
            # On a buffer filled by hand there are no environment steps to count, so the interval counts updates.
            if not self._progress.steps and self._n_updates % max(self.target_update_interval, 1) == 0:
                self._update_target_network()

        self._progress.updated_at = self._progress.steps
        if self._progress.target_copy_due:
            self._update_target_network()
        self._record_update(total_loss / gradient_steps, total_q / gradient_steps)

    @has_compiled_equivalent
    def _run_update(self, plan: ExecutionPlan, size: int, fraction_done: float) -> UpdateResult:
        """Sample a batch, compute its targets, and take a gradient step towards them."""
        batch, weights = self._sample_batch(plan, size, fraction_done)  # uses `replay_indices`
        batch, targets = self._compute_targets(plan, batch)  # uses `td_targets`
        return plan.engine.apply_update(batch, targets, weights, plan.settings, self._compute_losses)  # `compute_loss`

    # The target update.

    def _on_step(self) -> None:
        self._n_calls += 1
        # Both lessons update the target network after this step's gradient update, which has yet to happen.
        self._progress.target_copy_due = self._n_calls % (self.target_update_interval // self.n_envs or 1) == 0
        self.exploration_rate = self._compute_epsilon()

    def _update_target_network(self) -> None:
        """With ``target_network=False`` the target network is never read, and serves only whoever loads the model."""
        plan = self._get_plan()
        plan.engine.update_target_network(self.tau if self.target_network else 1.0)
        self._progress.target_copy_due = False
        if plan.fused:
            plan.fused.clear_target_cache()
