"""The only choice of device, engine, replay and fused path."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import NoneType
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from .compatibility import ModelSignature, find_unsupported_feature
from .hook_validation import Overrides
from .interfaces import Batch, Engine, FusedUpdate, Settings
from .network_spec import read_network
from .priorities import Priorities
from .replay import ArrayReplay, IndexedReplay, Replay, build_replay
from .torch_engine import TorchEngine
from .vec_env_stepper import VecEnvStepper

# The compiled engine has one thread. Beyond this many weights, or weights times transitions, torch's several win.
MAX_WEIGHT_COUNT, MAX_WEIGHTS_TIMES_BATCH_SIZE = 2_000_000, 100_000_000
_ROLLOUT_EVENTS = "on_rollout_start", "_on_rollout_start", "on_rollout_end", "_on_rollout_end"


class Components(NamedTuple):
    """The model's objects that a plan is built on.

    :param has_float_rows: The last observation is a contiguous row of float32 per environment.
    """

    policy: DQNPolicy
    env: VecEnv | None
    replay_buffer: ReplayBuffer
    normalizer: VecNormalize | None
    rng: np.random.Generator
    has_float_rows: bool


@dataclass(frozen=True, slots=True)
class ExecutionPlan:
    """How a model acts, stores and updates, for as long as its settings and structure stay the same.

    :param torch_reason: Why ``engine="auto"`` has chosen torch.
    :param fused: Does a whole update in one call, if the targets and the loss are the defaults.
    :param fused_select: Returns epsilon-greedy actions in one call, if action selection is the default.
    :param fused_store: Stores a step on which no episode ended in one call, and returns whether it did.
    :param fused_sample: Returns a batch in one call, if sampling is uniform.
    """

    settings: Settings
    components: Components
    overrides: Overrides
    signature: ModelSignature
    engine: Engine
    replay: Replay
    priorities: Priorities | None
    stepper: VecEnvStepper | None
    torch_reason: str | None
    fused: FusedUpdate | None = None
    fused_select: Callable[[np.ndarray, float], np.ndarray] | None = None
    fused_store: Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], bool] | None = None
    fused_sample: Callable[[int, int, float], Batch] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return NoneType, ()  # It holds views of tensors, so a copy of the model builds its own plan.

    @property
    def calls_td_targets(self) -> bool:
        """Whether the targets come from the model's method, because the engine's would differ."""
        is_overridden = "td_targets" in self.overrides.called_hooks or "q_values" in self.overrides.methods
        return is_overridden or (self.settings.munchausen and not self.torch_reason)

    def matches_components(self) -> bool:
        """Return whether nothing inside the policy, the buffer or the environment has been replaced."""
        is_same_env = self.stepper is None or self.stepper.matches_env()
        return is_same_env and self.replay.matches_buffer() and self.signature.matches_policy()


def find_torch_reason(policy: DQNPolicy, settings: Settings, overrides: Overrides) -> str | None:
    """Return why the torch engine must run ``policy``, or ``None`` if the compiled one is to."""
    if settings.engine == "torch":
        return "engine='torch'"
    reason = "compute_loss is overridden" if "compute_loss" in overrides.hooks else find_unsupported_feature(policy)
    if reason and settings.engine == "compiled":
        raise ValueError(f"The compiled engine cannot run this model: {reason}. Use engine='auto' or 'torch'.")
    if reason or settings.engine == "compiled":
        return reason
    weight_count = sum(parameter.numel() for parameter in policy.q_net.parameters())
    if weight_count > MAX_WEIGHT_COUNT or weight_count * settings.batch_size > MAX_WEIGHTS_TIMES_BATCH_SIZE:
        return f"torch is faster with {weight_count:,} weights and batches of {settings.batch_size:,}"
    return None


def build_plan(
    settings: Settings, components: Components, overrides: Overrides, previous: ExecutionPlan | None
) -> ExecutionPlan:
    """Return the plan for these values. The parts of the ``previous`` plan that still hold are reused."""
    policy, env, buffer, normalizer, *_ = components
    torch_reason = find_torch_reason(policy, settings, overrides)
    is_same_policy = previous and previous.signature.policy is policy and previous.signature.matches_policy()
    if previous and is_same_policy and bool(torch_reason) == bool(previous.torch_reason):
        engine = previous.engine
    elif torch_reason:
        engine = TorchEngine(policy)
    else:
        from .compiled.engine import CompiledEngine  # compiled only for those who use it

        engine = CompiledEngine(policy, read_network(policy.q_net))

    replay = build_replay(buffer, normalizer, env, settings.masked)
    if not isinstance(replay, IndexedReplay) and buffer is not None:
        _check_custom_buffer(settings)
    priorities = Priorities(replay) if settings.prioritized and isinstance(replay, IndexedReplay) else None
    stepper = None if env is None else VecEnvStepper(env, settings.masked, previous.stepper if previous else None)

    signature = ModelSignature(policy, tracks_optimizer_state=not torch_reason)
    plan = ExecutionPlan(settings, components, overrides, signature, engine, replay, priorities, stepper, torch_reason)
    return plan if torch_reason else _add_fused_kernels(plan)


def _add_fused_kernels(plan: ExecutionPlan) -> ExecutionPlan:
    """Return ``plan`` with each compiled kernel that would bypass none of the user's code."""
    from .compiled.engine import CompiledEngine
    from .compiled.fused_update import CompiledUpdate

    settings, components, engine, replay = plan.settings, plan.components, plan.engine, plan.replay
    if not (isinstance(engine, CompiledEngine) and engine.supports_fusion and plan.stepper):
        return plan
    if not (isinstance(replay, ArrayReplay) and replay.observation_rows) or components.normalizer:
        return plan
    kernels, hooks = CompiledUpdate(engine, replay, components.rng), plan.overrides.called_hooks
    has_default_update = not plan.calls_td_targets and "_run_update" not in plan.overrides.methods
    has_plain_rows = components.has_float_rows and plan.stepper.has_float_rows() and not settings.masked
    is_uniform = settings.replay and not settings.prioritized and "replay_indices" not in hooks
    return replace(
        plan,
        fused=kernels if has_default_update else None,
        fused_select=kernels.select_actions if has_plain_rows and "choose_actions" not in hooks else None,
        fused_store=kernels.store_step if has_plain_rows else None,
        fused_sample=kernels.sample_batch if has_plain_rows and is_uniform else None,
    )


def _check_custom_buffer(settings: Settings) -> None:
    has_n_steps = max(settings.n_steps, settings.initial_n_steps or 1) > 1
    if has_n_steps or settings.prioritized or settings.masked or not settings.replay:
        raise ValueError(
            "A custom replay buffer, or optimize_memory_usage, samples its own batches, so n_steps, prioritized, "
            "masked and replay=False would have no effect. Drop one or the other."
        )


class CallbackPlan(NamedTuple):
    """Which events a callback gets, and whether the execution plan must be verified after each.

    :param stride: It gets ``on_step`` when an episode ends, and otherwise once in this many steps.
    """

    exists: bool = True
    has_rollout_events: bool = True
    stride: int = 1
    may_modify: bool = True


def build_callback_plan(callback: MaybeCallback, progress_bar: bool) -> CallbackPlan:
    """Return the plan for these arguments of ``learn``."""
    callbacks = _flatten_callbacks(callback)
    may_modify = not all(getattr(item, "read_only", type(item) is ProgressBarCallback) for item in callbacks)
    stride = 1 if may_modify or progress_bar else getattr(callback, "stride", 1)
    has_rollout_events = stride == 1 and any(
        name in vars(item) or getattr(type(item), name) is not getattr(BaseCallback, name)
        for item in callbacks
        if isinstance(item, BaseCallback)
        for name in _ROLLOUT_EVENTS
    )
    return CallbackPlan(bool(callbacks) or progress_bar, has_rollout_events, stride, may_modify)


def _flatten_callbacks(callback: MaybeCallback) -> list[object]:
    if type(callback) is CallbackList or isinstance(callback, list):
        children = callback.callbacks if isinstance(callback, CallbackList) else callback
        return [item for child in children for item in _flatten_callbacks(child)]
    return [] if callback is None else [callback]
