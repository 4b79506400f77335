"""Detect training faults that raise no error."""

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import nn

from .support import critics
from .support.base import PeriodicCallback, require_step_locals
from .support.checks import check_integer
from .support.isolation import fork_rng, set_inference_mode
from .support.logs import log_scalars
from .support.samples import RecentStates, States

STATE_COUNT = 128  # Each check uses this many states, spread over the steps since the last one.
MAX_DORMANT_FRACTION = 0.9  # Healthy ReLU layers often have half their units dormant.
DORMANT_ACTIVITY = 0.025  # A unit is dormant when its mean output is at most this fraction of its layer's.
MIN_HIDDEN_UNITS = 8  # Narrower layers are outputs, such as an actor's final tanh.
ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh)
MIN_TARGET_UPDATES = 10
RESUME_EPISODE_COUNT = 10  # After a resume, the reward range is unknown until this many episodes have ended.


class Finding(str):
    """Sentences that give the step, the evidence and what to try, with ``kind`` and ``timestep`` for programs."""

    kind: str
    timestep: int


class HealthCallback(PeriodicCallback):
    """Detect faults that raise no error, and add each kind to ``findings`` once. It never stops training.

    The kinds are ``"non-finite"``, ``"value-bound"``, ``"dormant"``, ``"no-updates"`` and ``"few-target-copies"``.
    A check that cannot run on this model warns, and ``skipped`` then holds the reason under its kind.

    :param check_freq: Environment steps between checks of the network. Rewards and observations are checked at every
        step, and the budget before the first.
    :param verbose: 1 prints each finding as it is made.
    """

    read_only = True

    def __init__(self, check_freq: int = 1_000, verbose: int = 1) -> None:
        super().__init__(verbose)
        self.check_freq = check_integer("check_freq", check_freq)
        self.findings: list[Finding] = []
        self.skipped: dict[str, str] = {}
        self._previous_check: tuple[States, np.ndarray] | None = None
        self._min_reward = self._max_reward = 0.0
        self._entropy_bonus = 0.0
        self._episodes_to_wait = 0
        self._previous_model: object = None

    def _get_period(self) -> int:
        return self.check_freq

    def _start_run(self) -> None:
        require_step_locals("HealthCallback", self.model)
        if self._previous_model is not self.model:
            self._previous_model, self._previous_check = self.model, None
            self._recent = RecentStates(self.model, STATE_COUNT)
            # A trained model's values include rewards that this callback has not observed yet.
            self._episodes_to_wait = RESUME_EPISODE_COUNT if self.model._n_updates else 0
        self._recent.attach_env(self.training_env)
        self._next_sample_timestep = 0
        if not critics.has_readable_critic(self.model):
            reason = f"it finds no critic in {type(self.model).__name__}. It supports {critics.SUPPORTED}"
            self._skip_check("value-bound", reason)
        elif self.model.gamma >= 1:  # type: ignore[attr-defined]
            self._skip_check("value-bound", "with gamma 1, the rewards put no bound on the values")
        if isinstance(self.model, OffPolicyAlgorithm):
            self._check_budget(self.model)

    def _on_step(self) -> bool:
        # PPO and SAC crash on the very next action after a NaN observation, so this cannot wait for a check.
        locals_ = self.locals
        rewards, dones = locals_["rewards"].tolist(), locals_["dones"].tolist()
        is_finite = math.isfinite(sum(rewards)) and _is_finite(locals_["new_obs"])
        if True in dones:
            self._episodes_to_wait -= dones.count(True)
            # `new_obs` already belongs to the next episode.
            is_finite = is_finite and all(_is_finite(info.get("terminal_observation", 0)) for info in locals_["infos"])
        if not is_finite:
            source = "an observation" if math.isfinite(sum(rewards)) else "a reward"
            advice = "Look for a division by zero or an overflow in its step(); SB3's VecCheckNan raises at that step."
            self._add_finding("non-finite", f"the environment returned {source} that is NaN or infinite. {advice}")
            return True
        for reward in rewards:
            if reward > self._max_reward:
                self._max_reward = reward
            elif reward < self._min_reward:
                self._min_reward = reward
        if self.num_timesteps >= self._next_sample_timestep:
            self._recent.add(self.locals, self.n_calls % len(rewards))
            self._next_sample_timestep = self.num_timesteps + self.check_freq // STATE_COUNT
        return self.num_timesteps < self._next_counter or super()._on_step()

    def _finish_run(self) -> None:
        if self.model._n_updates == 0:
            self._add_finding("no-updates", "training ended before the first update. Train for longer.")
        if self._episodes_to_wait > 0:
            self._skip_check("value-bound", f"after a resume it needs the rewards of {RESUME_EPISODE_COUNT} episodes")

    def _check_budget(self, model: Any) -> None:
        total = model._total_timesteps
        if model.gradient_steps == 0:
            self._add_finding("no-updates", "gradient_steps is 0, so there will be no updates. Set it to 1 or more.")
        elif self._last_timestep <= model.learning_starts:
            self._add_finding(
                "no-updates",
                f"training ends at step {total:,} and learning_starts is {model.learning_starts:,}, so there will be "
                "no updates. Lower learning_starts, or train for longer.",
            )
        elif critics.has_q_network(model) and getattr(model, "target_network", True):
            interval = model.target_update_interval
            update_count = total // interval - model.learning_starts // interval
            if update_count * model.tau < MIN_TARGET_UPDATES:
                soft = f", each with only tau={model.tau:g}" if model.tau < 1 else ""
                self._add_finding(
                    "few-target-copies",
                    f"with target_update_interval={interval:,}, {total:,} steps allow {update_count:,} target "
                    f"updates{soft}. Each full update propagates rewards only one step further, so the values will "
                    "miss later rewards. Lower target_update_interval, or train for longer.",
                )

    def _run_measurement(self) -> bool:
        model = self.model
        for name, weights in model.policy.named_parameters():
            if not _is_finite(weights.detach().float().cpu().numpy()):
                advice = "Lower the learning rate, clip gradients, or scale the rewards and observations down."
                self._add_finding("non-finite", f"the weights {name} contain NaN or infinity. {advice}")
                return True
        if (states := self._recent.get_batch()) is None:
            return True
        scalars = {}
        with fork_rng(0, model.device), set_inference_mode(model.policy):
            # Before the hooks are registered: a compiled model that found them in `predict` would fall back to torch.
            actions = states.predict_actions(model)
            with _record_dormant_fractions(model.policy) as dormant:
                if not critics.has_q_network(model):  # DQN acts with the network that gives its values.
                    states.predict_actions(model.policy)
                if critics.has_readable_critic(model):
                    prediction = critics.predict_values(model, states.observations, actions, states.hidden_states)
                    scalars["health/value"] = self._check_values(prediction.values, prediction.bonuses)
            if self._previous_check is not None:
                before, after = self._previous_check[1], self._previous_check[0].predict_actions(model)
                scalars["health/policy_churn"] = _compute_churn(before, after, model.action_space)
        self._previous_check = states, actions
        if dormant:
            layer = max(dormant, key=dormant.__getitem__)
            scalars["health/dormant_share"] = dormant[layer]
            if dormant[layer] >= MAX_DORMANT_FRACTION:
                self._add_finding(
                    "dormant",
                    f"{dormant[layer]:.0%} of the units in layer {layer} are dormant: almost inactive on "
                    f"{len(actions)} recent states. Lower the learning rate, or normalize the observations.",
                )
        else:
            self._skip_check("dormant", f"no layer of {MIN_HIDDEN_UNITS} or more units has a supported activation")
        log_scalars(self.logger, {**scalars, "health/findings": len(self.findings)}, model.num_timesteps)
        return True

    def _check_values(self, values: np.ndarray, bonuses: np.ndarray) -> float:
        """Report values that no policy could obtain, and return their median."""
        median, gamma = float(np.median(values)), self.model.gamma  # type: ignore[attr-defined]
        self._entropy_bonus = max(self._entropy_bonus, abs(float(bonuses.mean())))
        if not np.isfinite(values).all():
            self._add_finding("non-finite", "predicted values are NaN or infinite. Lower the learning rate.")
        elif gamma < 1 and self._episodes_to_wait <= 0:
            bonus = self._entropy_bonus
            bounds = critics.compute_value_bounds(self._min_reward - bonus, self._max_reward + bonus, gamma)
            low, high, _ = bounds
            if bounds.is_divergent(median, is_final=self.model.num_timesteps >= self._last_timestep):
                self._add_finding(
                    "value-bound",
                    f"the median predicted value is {median:.4g}, but the rewards seen so far allow only {low:.4g} "
                    f"to {high:.4g} at gamma {gamma:g}, so the values are diverging. Lower the learning rate; with "
                    "bootstrapped Q-values, also try a slower target network or double DQN.",
                )
        return median

    def _skip_check(self, kind: str, reason: str) -> None:
        if kind not in self.skipped:
            self.skipped[kind] = f"HealthCallback cannot run its {kind} check: {reason}."
            warnings.warn(self.skipped[kind], stacklevel=1)

    def _add_finding(self, kind: str, text: str) -> None:
        if any(finding.kind == kind for finding in self.findings):
            return
        finding = Finding(f"At step {self.model.num_timesteps:,}, {text}")
        finding.kind, finding.timestep = kind, self.model.num_timesteps
        self.findings.append(finding)
        if self.verbose:
            print(finding)


def _is_finite(values: Any) -> bool:
    if isinstance(values, dict):
        return all(map(_is_finite, values.values()))
    array = np.asarray(values)
    if array.dtype.kind != "f":
        return True
    # This runs at every step, and summing a short list costs a third of two NumPy calls. The sum can only overflow.
    return (array.size <= 32 and math.isfinite(sum(array.ravel().tolist()))) or bool(np.isfinite(array).all())


@contextmanager
def _record_dormant_fractions(network: nn.Module) -> Iterator[dict[str, float]]:
    """Yield a dict that receives the fraction of dormant units of each hidden layer that runs in the block."""
    fractions: dict[str, float] = {}

    def record_layer(name: str, _module: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        units = output.movedim(1, -1) if output.ndim == 4 else output  # A convolution's units are its channels.
        activity = units.detach().abs().reshape(-1, units.shape[-1]).mean(dim=0).float().cpu().numpy()
        if len(activity) >= MIN_HIDDEN_UNITS:
            fractions[name] = float((activity <= DORMANT_ACTIVITY * activity.mean()).mean())

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if isinstance(module, ACTIVATIONS):
                # `register_forward_hook` advances a global counter, which makes LessonDQN rebuild its engine.
                module._forward_hooks[-1] = partial(record_layer, name)
                hooks.callback(module._forward_hooks.pop, -1)
        yield fractions


def _compute_churn(before: np.ndarray, after: np.ndarray, space: spaces.Space) -> float:
    """Return the fraction of actions that changed; for continuous ones, their mean change relative to the range."""
    if isinstance(space, spaces.Box):
        return float(np.mean(np.abs(after - before) / (space.high - space.low + 1e-8)))
    return float(np.mean(after != before))
