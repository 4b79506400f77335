"""BaseDQN: every override of SB3's machinery. The algorithm itself is in :mod:`.dqn`.

An :class:`.plan.ExecutionPlan` says how the model runs, and one rule keeps it valid: after user code has run, the plan
is verified once, and rebuilt if the model has changed.
"""

import copy
import dataclasses
import math
import secrets
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, Literal, Self

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import (
    GymEnv,
    MaybeCallback,
    PyTorchObs,
    RolloutReturn,
    TrainFreq,
    TrainFrequencyUnit,
)
from stable_baselines3.common.utils import FloatSchedule, get_device
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from ..callbacks.support.checks import reject_four_value_step
from ..callbacks.support.inspection import get_parameters
from ..callbacks.support.isolation import fork_rng
from ..callbacks.support.logs import flush_tensorboard
from ..callbacks.support.normalization import METADATA_ATTRIBUTE, get_training_statistics
from ..callbacks.support.serialization import patch_sb3_serializer
from . import auxiliary, hook_validation, metrics, rules, serialization
from .action_masks import apply_masks, validate_masks
from .checks import check_environment, check_name
from .compiled import batches
from .compiled.jit import skip_type_check
from .exploration import ActionRepeatExplorer, select_count_based_actions
from .frame_replay import FrameReplayBuffer, find_stack_size
from .interfaces import Array, Batch, Scalar, Settings, UpdateResult
from .migrations import FORMAT, migrate_attributes
from .network_spec import find_one_hot_units, overrides_action_selection
from .networks import ScaleOutputs, add_layers, apply_he_init, find_layer, shrink_output_layer
from .normalization import InputStatistics, RewardScale
from .observations import Observations, ObservationsLike, SpaceInfo, is_finite, map_arrays
from .plan import CallbackPlan, Components, ExecutionPlan, build_callback_plan, build_plan, find_torch_reason
from .policy_files import make_loadable
from .replay import STOCK_BUFFERS, IndexedReplay, build_replay, can_index, get_equal_weights, to_numpy
from .serialization import File
from .settings import SETTINGS, check_settings, get_setting_names, normalize_settings, to_builtin
from .state import Progress
from .torch_engine import TorchEngine, to_device
from .vec_env_stepper import get_final_observations

type RecurrentState = tuple[np.ndarray, ...] | None

ANNEALING_FRACTION = 0.75  # Of the budget, for `initial_n_steps` and `initial_gamma`.
_FLOAT32 = np.dtype(np.float32)
_STEP = TrainFrequencyUnit.STEP
_DEFAULT_CALLBACK_PLAN = CallbackPlan()
_PLAN_LOCK = threading.RLock()  # another thread may call `predict` during training
# The model and batch of the `td_targets` call that this thread is in.
_CURRENT_BATCH: ContextVar[tuple[object, Batch] | None] = ContextVar("current_batch", default=None)
_REPLACEABLE_METHODS = *hook_validation.HOOKS, "q_values", "predict"
_get_replaceable_methods = attrgetter(*_REPLACEABLE_METHODS)
_get_settings = attrgetter(*Settings._fields)
_get_components = attrgetter("policy", "env", "replay_buffer", "_vec_normalize_env", "_progress.rng")
_select_epsilon_greedy = skip_type_check(batches.select_epsilon_greedy)
_make_rollout_return = lru_cache(16)(RolloutReturn)  # making one takes as long as storing a step


class BaseDQN(DQN):
    """Collects experience, runs the plan and saves the model for :class:`.dqn.LessonDQN`, which sets these names."""

    replay: bool
    target_network: bool
    double: bool
    munchausen: bool
    loss: str
    exploration_steps: int | None
    exploration_episodes: int | None
    count_based: bool
    persistent: bool
    masked: bool
    he_init: bool
    small_output_init: bool
    layer_norm: bool
    scale_inputs: bool | Literal["warm-up"]
    scale_rewards: bool
    dueling: bool
    prioritized: bool
    priority_alpha: float
    priority_beta: float
    distributional: bool
    n_atoms: int
    support: tuple[float, float] | None
    initial_n_steps: int | None
    initial_gamma: float | None
    engine: str
    choose_actions: Callable[..., np.ndarray]
    replay_indices: Callable[..., np.ndarray]
    td_targets: Callable[..., np.ndarray]
    compute_loss: Callable[..., th.Tensor]
    _update_target_network: Callable[..., None]

    def __init__(self, policy: str | type[DQNPolicy], env: GymEnv | str | None, *args: Any, **kwargs: Any) -> None:
        known = get_setting_names(type(self))
        for name in kwargs:
            check_name("setting", name, known)
        super().__init__(policy, env, *args, _init_setup_model=False, **kwargs)  # type: ignore[arg-type, misc]
        arguments = dict(zip(list(get_parameters(DQN))[2:], args, strict=False)) | kwargs
        self.exploration_rate = self.exploration_initial_eps
        self.needs_vec_normalize: bool | None = False  # It was saved while training on normalised observations.

        # These names are keys in model files.
        self._hooks: list[str] = []  # The hooks that were overridden when it was saved.
        self._has_plain_output_layer = False
        self._progress, self._persistence = Progress(), ActionRepeatExplorer()
        self._action_counts: dict[int, np.ndarray] = {}
        self._input_moments, self._reward_unit = InputStatistics(), RewardScale()

        # These are never saved.
        self._has_auto_device = arguments.get("device", "auto") == "auto"
        self._plan: ExecutionPlan | None = None
        self._plan_key: object = None
        self._verified_plan: ExecutionPlan | None = None  # Set only in `learn`, while no user code has run since.
        self._callback_plan: CallbackPlan | None = None
        self._pending_update: tuple[Scalar, Scalar] | None = None
        self._weight_versions: list[int] | None = None

    @property
    def active_engine(self) -> str:
        """The engine in use: ``"compiled"`` or ``"torch"``."""
        return self._get_plan().engine.name

    def subtract_space_starts(self, observations: Observations) -> Observations:
        """Return a batch as ``policy`` takes it, which differs only for a discrete space that does not start at 0."""
        return self._spaces.subtract_starts(observations)

    # The plan.

    def _get_plan(self) -> ExecutionPlan:
        """Return a plan that is valid now."""
        return self._verified_plan or self._verify_plan()

    def _verify_plan(self) -> ExecutionPlan:
        """Compare the plan with the model, and rebuild it if they differ."""
        attributes, last = vars(self), self._last_obs
        has_float_rows = type(last) is np.ndarray and last.dtype == _FLOAT32 and last.ndim == 2 and last.flags.carray
        # The number of attributes changes when any other method is replaced on the instance.
        assigned = [attributes[name] for name in _REPLACEABLE_METHODS if name in attributes]
        methods = len(attributes), _get_replaceable_methods(type(self)), assigned
        key = _get_settings(self), _get_components(self), has_float_rows, methods
        plan = self._plan
        if plan is None or key != self._plan_key or not plan.matches_components():
            return self._rebuild_plan(key)
        if plan.fused:  # the signature does not cover in-place changes of the target network or the buffer
            plan.fused.clear_target_cache()
        return plan

    def _rebuild_plan(self, key: tuple[tuple, tuple, bool, tuple]) -> ExecutionPlan:
        with _PLAN_LOCK:
            previous = self._plan
            settings, components = Settings._make(key[0]), Components._make((*key[1], key[2]))
            plan = build_plan(settings, components, self._find_overrides(), previous)
            self._plan, self._plan_key = plan, key
        reason = plan.torch_reason if self.verbose and self.engine == "auto" else None
        if reason and reason != (previous and previous.torch_reason):
            print(f"Using the torch engine, because {reason}.")
        return plan

    def _resume_after_user_code(self) -> ExecutionPlan:
        """Verify the plan. In ``learn`` it then stays verified, unless overridden methods run between the steps."""
        plan = self._verify_plan()
        self._verified_plan = plan if self._callback_plan and not plan.overrides.methods else None
        return plan

    def _find_overrides(self) -> hook_validation.Overrides:
        overrides = hook_validation.find_overrides(self, overrides_action_selection(self.policy))
        is_indexed = self.replay_buffer is None or can_index(self.replay_buffer)
        hook_validation.check_overrides(hook_validation.find_user_methods(self), overrides, vars(self), is_indexed)
        return overrides

    # Building the model.

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        check_environment(env)
        return DQN._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        if not issubclass(self.policy_class, DQNPolicy):
            raise ValueError(f"{self.policy_class.__name__} is not a DQN policy. Use the algorithm that it belongs to.")
        has_stored_generators = self._restore_state()
        self._normalize_settings()
        self._spaces = SpaceInfo(self.observation_space, self.action_space)  # type: ignore[arg-type]
        if self._has_auto_device and self.device.type != "cpu" and self._suits_compiled_engine():
            self.device = th.device("cpu")

        progress, n_steps = self._progress, self.n_steps
        generators = progress.rng, progress.predict_rng
        if isinstance(self.observation_space, spaces.Dict) or self.replay_buffer_class is not None:
            self.n_steps = 1  # SB3 supports n_steps only in one of its buffers, and we sum the rewards ourselves
        super()._setup_model()
        self.n_steps = n_steps
        if has_stored_generators:
            progress.rng, progress.predict_rng = generators
        self._apply_switches(self.policy)
        self._verify_plan()

    def _normalize_settings(self) -> None:
        attributes = vars(self)
        names = get_setting_names(type(self)) & attributes.keys()
        attributes |= normalize_settings({name: attributes[name] for name in (*names, "_stats_window_size")})
        self._convert_train_freq()
        has_default_buffer = self.replay_buffer_class is None and not self.optimize_memory_usage
        if has_default_buffer and self.env is not None and (stack_size := find_stack_size(self.env)):
            self.replay_buffer_class = FrameReplayBuffer
            self.replay_buffer_kwargs.setdefault("stack_size", stack_size)
        if self.replay_buffer_class in (*STOCK_BUFFERS, FrameReplayBuffer):
            if self.replay_buffer_class in STOCK_BUFFERS:  # let SB3 choose again, since n_steps may have changed
                self.replay_buffer_class = None
            buffer_n_steps = self.replay_buffer_kwargs.pop("n_steps", 1)
            self.n_steps = buffer_n_steps if self.n_steps == 1 else self.n_steps
            self.replay_buffer_kwargs.pop("gamma", None)
        check_settings(attributes, self.n_envs)

    def _build_policy(self, action_space: spaces.Space) -> DQNPolicy:
        schedule = FloatSchedule(self.learning_rate)
        return self.policy_class(self.observation_space, action_space, schedule, **self.policy_kwargs)  # type: ignore[return-value]

    def _suits_compiled_engine(self) -> bool:
        """Return whether the compiled engine would run this model if it were on the CPU."""
        with fork_rng(0):
            policy = self._build_policy(self.action_space)
            self._apply_switches(policy)
        overrides = hook_validation.find_overrides(self, overrides_action_selection(policy))
        return find_torch_reason(policy, Settings._make(_get_settings(self)), overrides) is None

    def _apply_switches(self, policy: DQNPolicy) -> None:
        if self.dueling or self.distributional or self.scale_inputs or self.scale_rewards or self.layer_norm:
            for network in policy.q_net, policy.q_net_target:
                add_layers(
                    network,
                    scale_inputs=self.scale_inputs,
                    layer_norm=self.layer_norm,
                    dueling=self.dueling,
                    n_atoms=self.n_atoms if self.distributional else 1,
                    support=self.support,
                    scale_rewards=self.scale_rewards,
                    make_output_layer=self._make_output_layer,
                )
            options = {"lr": policy.optimizer.defaults["lr"], **policy.optimizer_kwargs}
            policy.optimizer = policy.optimizer_class(policy.q_net.parameters(), **options)
            make_loadable(policy)
        if self.he_init:
            apply_he_init(policy.q_net)
        if self.small_output_init:
            shrink_output_layer(policy.q_net)
        policy.q_net_target.load_state_dict(policy.q_net.state_dict())
        policy.q_net_target.set_training_mode(False)

    def _make_output_layer(self, original: nn.Linear, output_count: int) -> nn.Module:
        """Only the user's policy knows how to build its output layer, so ask it for one with more actions."""
        if (
            self.policy_class is DQNPolicy
            or self.policy_class in self.policy_aliases.values()
            or self._has_plain_output_layer
        ):
            return nn.Linear(original.in_features, output_count)
        layer = self._build_policy(spaces.Discrete(output_count)).q_net.q_net[-1]
        if getattr(layer, "out_features", None) != output_count:
            raise ValueError(
                f"dueling and distributional need an output layer of {output_count} units, but "
                f"{self.policy_class.__name__} built {layer} for that many actions. Size it from action_space.n."
            )
        return layer

    def set_random_seed(self, seed: int | None = None) -> None:
        if seed is None:
            return
        super().set_random_seed(int(seed))
        self._progress.rng, self._progress.predict_rng = np.random.default_rng(seed).spawn(2)
        # SB3 gives environment i the seed `seed + i`, so runs with neighbouring seeds would share start states.
        if self.env is not None:
            self.env.seed(int(np.random.default_rng([seed, self._progress.steps]).integers(2**31)))

    # Q-values and actions.

    def q_values(
        self, observations: ObservationsLike, target: bool = False, action_masks: ArrayLike | None = None
    ) -> np.ndarray:
        """Return Q-values, with a row per observation and a column per action.

        :param observations: One observation or a batch, as :meth:`predict` takes them.
        :param target: Use the target network. A model without one uses its online network.
        :param action_masks: Illegal actions get minus infinity. In ``td_targets``, the batch's masks are the default.
        """
        current = _CURRENT_BATCH.get()
        batch = current[1] if current and current[0] is self else None
        is_in_batch = batch and (observations is batch.next_observations or observations is batch.observations)
        rows = observations if is_in_batch else self._spaces.to_batch(observations, self.policy)[0]
        plan = self._plan if batch and self._plan else self._get_plan()
        q = plan.engine.predict_q_values(self._spaces.subtract_starts(rows), target and self.target_network)  # type: ignore[arg-type]
        if action_masks is not None:
            return apply_masks(q, validate_masks(action_masks, *q.shape))
        if batch is None or batch.masks is None:
            return q
        if not is_in_batch:
            raise ValueError(
                "In td_targets, q_values knows the masks only of batch.observations and batch.next_observations "
                "themselves. For a copy or a part of them, pass action_masks."
            )
        return apply_masks(q, batch.next_masks if observations is batch.next_observations else batch.masks)

    def predict(
        self,
        observation: ObservationsLike,
        state: RecurrentState = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, RecurrentState]:
        """Return the greedy action, or unless ``deterministic`` that of ``choose_actions``, as SB3's DQN does.

        :param action_masks: Which actions are legal, for each observation. A masked model needs them.
        """
        if self.masked and action_masks is None:
            raise ValueError("This model was trained with masked=True. Pass the legal actions as action_masks.")
        plan, first_action = self._verified_plan or self._verify_plan(), self._spaces.first_action
        batch, is_batch = self._spaces.to_batch(observation, self.policy)
        if plan.overrides.policy_selects_actions:
            unbatched = batch if is_batch else map_arrays(lambda array: array[0], batch)
            actions, state = self._predict_with_policy(plan, unbatched, state, episode_start, deterministic)
            if deterministic and action_masks is None:
                return actions + first_action if first_action else actions, state
            q = self._to_one_hot(actions)
        else:
            q = self._compute_q_values(plan, batch)
        masks = None if action_masks is None else validate_masks(action_masks, *q.shape)
        if deterministic:
            actions = apply_masks(q, masks).argmax(1)
        else:
            actions = self._select_actions(plan, q, masks, self._progress.predict_rng)
        if first_action:
            actions = actions + first_action
        return actions if is_batch else actions.reshape(()), state

    def _compute_q_values(self, plan: ExecutionPlan, observations: Observations) -> np.ndarray:
        if "q_values" in plan.overrides.methods:
            return np.array(self.q_values(observations), np.float32, order="C")
        return plan.engine.predict_q_values(self._spaces.subtract_starts(observations))

    def _select_actions(
        self, plan: ExecutionPlan, q: np.ndarray, masks: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        q = apply_masks(q, masks)
        if "choose_actions" in plan.overrides.called_hooks:
            actions = self.choose_actions(q, rng)
            return hook_validation.validate_actions("choose_actions", actions, len(q), self._spaces.n_actions, masks)
        return _select_epsilon_greedy(np.ascontiguousarray(q), self.exploration_rate, rng.random(len(q)))

    def _predict_with_policy(
        self, plan: ExecutionPlan, observations: Observations, *arguments: Any
    ) -> tuple[np.ndarray, RecurrentState]:
        assert isinstance(plan.engine, TorchEngine)
        with plan.engine.lock:
            return self.policy.predict(self.subtract_space_starts(observations), *arguments)

    def _to_one_hot(self, actions: np.ndarray) -> np.ndarray:
        """Return Q-values whose greedy actions are those that the user's policy has selected."""
        count, n_actions = np.size(actions), self._spaces.n_actions
        actions = hook_validation.validate_actions("The policy's predict", np.ravel(actions), count, n_actions, None)
        return (actions[:, None] == np.arange(n_actions)).astype(np.float32)

    # The training loop.

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str = "DQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        self._callback_plan = build_callback_plan(callback, progress_bar)
        try:
            super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)  # type: ignore[arg-type]
            self._record_metrics()
        except BaseException as error:
            self._last_obs = None  # the environments may be a step ahead of it, so they must be reset before resuming
            reject_four_value_step(error)
            raise
        finally:
            self._callback_plan = self._verified_plan = self._weight_versions = None
            if hasattr(self, "_logger"):
                self._write_final_logs(log_interval)
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("This model has no environment. Pass env= to load(), or call set_env().")
        if self.scale_inputs and self.learning_starts < 20 and not self.num_timesteps:
            raise ValueError(
                f"scale_inputs first measures the inputs during the warm-up, and learning_starts="
                f"{self.learning_starts}. Set it to 20 or more."
            )
        self.policy.set_training_mode(False)
        self._plan_key = None  # a class may have been patched in a way that the key does not cover
        plan, progress = self._verify_plan(), self._progress
        assert plan.stepper is not None
        if lost := [name for name in self._hooks if name not in plan.overrides.hooks]:
            warnings.warn(
                f"This model was trained with its own {' and '.join(lost)}, but continues with the default. "
                "To keep it, load the file with the class that saved it.",
                stacklevel=5,
            )
        if plan.stepper.mask_tracker and plan.stepper.mask_tracker.current is None:  # they are first read at a reset
            self._last_obs = None
        if will_reset := reset_num_timesteps or self._last_obs is None:
            plan.replay.truncate_episodes()

        start = 0 if reset_num_timesteps else self.num_timesteps
        if not start:
            progress.horizon = total_timesteps
        missing = min(max(self.learning_starts, self.batch_size), plan.replay.capacity, start) - len(plan.replay)
        progress.refill_until = start + missing if missing > 0 else 0  # if it was loaded without its buffer

        is_custom_logger = self._custom_logger
        self._custom_logger = is_custom_logger or self._reopen_logger(tb_log_name, reset_num_timesteps)
        try:
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        finally:
            self._custom_logger = is_custom_logger
        progress.log_folder = self.logger.dir if self.tensorboard_log else None
        if will_reset:
            self._check_finite("observation", self._last_obs)  # type: ignore[arg-type]
            plan.stepper.start_episodes()
            if not (plan.replay.normalizer and plan.replay.normalizer.norm_obs):
                self._last_original_obs = self._last_obs
        self.exploration_rate = self._compute_epsilon()
        return result

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Follow SB3's order, with SB3's names in ``locals``, but store the step on which a callback stops."""
        plan = self._verified_plan or self._start_unverified_rollout()
        has_callback, has_rollout_events, stride, may_modify = (
            self._verified_plan and self._callback_plan
        ) or _DEFAULT_CALLBACK_PLAN
        if has_rollout_events:
            plan = self._send_event(callback.on_rollout_start, may_modify, plan)
        length, unit = train_freq
        progress, n_envs, continue_training = self._progress, env.num_envs, True
        num_collected_steps = num_collected_episodes = 0
        while continue_training and (num_collected_steps if unit is _STEP else num_collected_episodes) < length:
            if progress.target_copy_due:  # no gradient update followed the step on which it was due
                self._update_target_network()
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, n_envs)
            new_obs, rewards, dones, infos = (plan.stepper if env is self.env else env).step(actions)  # type: ignore[union-attr]
            self.num_timesteps += n_envs
            num_collected_steps += 1
            has_episode_end = True in dones.tolist()
            if has_callback and (stride == 1 or has_episode_end or self.num_timesteps % stride < n_envs):
                self._record_metrics()
                rewards, dones, infos = rewards.copy(), dones.copy(), list(infos)  # user code may keep them
                if may_modify:
                    self._verified_plan = None
                callback.update_locals({  # the names in SB3's `locals()`, which is slow to call
                    "self": self, "env": env, "callback": callback, "train_freq": train_freq,
                    "replay_buffer": replay_buffer, "action_noise": action_noise, "learning_starts": learning_starts,
                    "log_interval": log_interval, "num_collected_steps": num_collected_steps,
                    "num_collected_episodes": num_collected_episodes, "continue_training": True, "actions": actions,
                    "buffer_actions": buffer_actions, "new_obs": new_obs, "rewards": rewards, "dones": dones,
                    "infos": infos,
                })  # fmt: skip
                continue_training = bool(callback.on_step())
                if may_modify:
                    plan = self._resume_after_user_code()
                    has_episode_end = True in dones.tolist()

            self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)  # type: ignore[arg-type]
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            progress.steps += n_envs
            if not has_episode_end:
                self._on_step()
                continue
            ended = dones.nonzero()[0].tolist()
            progress.episodes += len(ended)
            self._on_step()
            for index in ended:
                num_collected_episodes += 1
                self._finish_episode(index, action_noise, log_interval)
        if continue_training and has_rollout_events:
            self._send_event(callback.on_rollout_end, may_modify, plan)
        if self._verified_plan is None and "train" in plan.overrides.methods:
            self._weight_versions = [parameter._version for parameter in self.q_net.parameters()]
        return _make_rollout_return(num_collected_steps * n_envs, num_collected_episodes, continue_training)

    def _start_unverified_rollout(self) -> ExecutionPlan:
        plan = self._resume_after_user_code()
        # Our own `train` clears these. So if the weights have changed, the user's has updated them without it.
        versions, self._weight_versions = self._weight_versions, None
        if versions and versions != [parameter._version for parameter in self.q_net.parameters()]:
            hook_validation.check_replaced_train(hook_validation.find_user_methods(self), plan.overrides, vars(self))
        return plan

    def _send_event(self, handler: Callable[[], None], may_modify: bool, plan: ExecutionPlan) -> ExecutionPlan:
        """Call a callback's method, and return the plan that is valid afterwards."""
        if not may_modify:
            handler()
            return plan
        self._record_metrics()
        self._verified_plan = None
        handler()
        return self._resume_after_user_code()

    def _finish_episode(self, env_index: int, action_noise: ActionNoise | None, log_interval: int | None) -> None:
        self._episode_num += 1
        if action_noise is not None:
            action_noise.reset(**({"indices": [env_index]} if self.n_envs > 1 else {}))
        self._record_metrics()
        is_unread = self._verified_plan and type(self._logger) is Logger and not self._logger.output_formats
        if log_interval is not None and self._episode_num % log_interval == 0 and not is_unread:
            self.dump_logs()

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return an action for each environment, and the same counted from 0 for the buffer."""
        plan, rng, info = self._verified_plan or self._verify_plan(), self._progress.rng, self._spaces
        observations: Observations = self._last_obs  # type: ignore[assignment]
        masks = plan.stepper.mask_tracker.current if self.masked else None  # type: ignore[union-attr]
        # SB3's warm-up is all random, but a schedule in steps or episodes applies from the first step.
        if self.num_timesteps < learning_starts and not (self.exploration_steps or self.exploration_episodes):
            equal_values = apply_masks(np.zeros((n_envs, info.n_actions), np.float32), masks)
            actions = batches.select_epsilon_greedy(equal_values, 1.0, rng.random(n_envs))
        elif self.count_based and info.is_discrete and not plan.overrides.replaces_action_selection:
            q, states = apply_masks(self._compute_q_values(plan, observations), masks), np.ravel(observations).tolist()  # type: ignore[arg-type]
            actions = select_count_based_actions(self._action_counts, states, q, self.exploration_rate, rng)
        elif plan.fused_select and self._verified_plan:
            actions = plan.fused_select(observations, self.exploration_rate)  # type: ignore[arg-type]
        elif "predict" in plan.overrides.methods:
            options = {} if masks is None else {"action_masks": masks}
            actions = self.predict(observations, deterministic=False, **options)[0] - info.first_action  # type: ignore[arg-type]
            actions = hook_validation.validate_actions("predict", actions, n_envs, info.n_actions, masks)
        else:
            if plan.overrides.policy_selects_actions:
                q = self._to_one_hot(self._predict_with_policy(plan, observations, None, None, False)[0])
            else:
                q = self._compute_q_values(plan, observations)
            actions = self._select_actions(plan, q, masks, rng)
            if self._verified_plan and "choose_actions" in plan.overrides.hooks:
                self._resume_after_user_code()
        if self.persistent and self._persistence.stuck:
            legal = np.ones((n_envs, info.n_actions), bool) if masks is None else masks
            for index, episode in enumerate(plan.stepper.episodes):  # type: ignore[union-attr]
                actions[index] = self._persistence.select_action(episode, actions[index], legal[index], rng)
        return actions + info.first_action if info.first_action else actions, actions

    def _compute_epsilon(self) -> float:
        progress = self._progress
        if self.exploration_episodes is not None:
            fraction = progress.episodes / self.exploration_episodes
        elif self.exploration_steps is not None:
            fraction = progress.steps / self.exploration_steps
        elif self.exploration_fraction > 0:
            is_running = self.num_timesteps < progress.horizon
            return self.exploration_schedule(1 - self.num_timesteps / progress.horizon if is_running else 0.0)
        else:
            fraction = 1.0
        start, end = self.exploration_initial_eps, self.exploration_final_eps
        return start + fraction * (end - start) if fraction < 1 else end

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict],
    ) -> None:
        """Store one step of every environment. Under ``VecNormalize``, raw values are stored."""
        plan, raw_reward, raw_obs = self._verified_plan or self._verify_plan(), reward, new_obs
        if replay_buffer is not plan.replay.buffer and not self._verified_plan:  # a subclass's second buffer
            replay = build_replay(replay_buffer, self._vec_normalize_env, self.env, self.masked)
            plan = dataclasses.replace(plan, replay=replay, priorities=None)
        if plan.priorities is not None:
            plan.priorities.set_max_priority()
        can_fuse = plan.fused_store and self._verified_plan and True not in dones.tolist()
        if not (can_fuse and plan.fused_store(self._last_obs, new_obs, buffer_action, reward)):  # type: ignore[arg-type, misc]
            before, normalizer = self._last_obs, plan.replay.normalizer
            if normalizer is not None:
                raw_reward = normalizer.get_original_reward()
                if normalizer.norm_obs:
                    before, raw_obs = self._last_original_obs, normalizer.get_original_obs()
            self._check_finite("reward", raw_reward)
            self._check_finite("observation", after := raw_obs)
            if True in dones.tolist():
                self._check_finite("observation", after := get_final_observations(raw_obs, dones, infos, normalizer))
            plan.stepper.store_step(plan.replay, before, after, buffer_action, raw_reward, dones, infos, new_obs)  # type: ignore[union-attr, arg-type]
        self._last_obs, self._last_original_obs = new_obs, raw_obs

        if self.scale_rewards:
            self._reward_unit.add_rewards(reward.tolist())
        if self.persistent:
            episodes = plan.stepper.episodes  # type: ignore[union-attr]
            for step in zip(episodes, buffer_action.tolist(), raw_reward.tolist(), dones.tolist(), strict=True):
                self._persistence.record_step(*step)

    def _check_finite(self, name: str, values: Observations) -> None:
        if not is_finite(values):
            raise FloatingPointError(
                f"The environment returned a NaN or infinite {name} at step {self.num_timesteps}. It was not stored, "
                "and the weights are unharmed. Fix the environment; SB3's VecCheckNan helps to find the cause."
            )

    # The steps of `LessonDQN.train`.

    def _prepare_updates(self, batch_size: int) -> bool:
        """Apply the learning-rate schedule and refit the scaling. Return whether there is enough to learn from."""
        plan, progress = self._verified_plan, self._progress
        if 0 < self.num_timesteps <= progress.refill_until:
            return False
        if plan:
            rate = self.lr_schedule(self._current_progress_remaining)
            for group in plan.components.policy.optimizer.param_groups:
                group["lr"] = rate
        else:
            plan = self._prepare_unverified_updates()
        if not self.replay and len(plan.replay) < batch_size:
            return False

        is_rescaled = self.scale_rewards and self._reward_unit.update_layers(self.policy)
        if self.scale_inputs and self._input_moments.is_due(progress.steps):
            source, one_hot_units = partial(self._get_recent_observations, plan), find_one_hot_units(self.q_net)
            is_rescaled |= self._input_moments.update_layers(
                self.policy, self.scale_inputs, progress.steps, source, one_hot_units
            )
        if is_rescaled and plan.fused:
            plan.fused.clear_target_cache()
        return True

    def _prepare_unverified_updates(self) -> ExecutionPlan:
        """``train`` was called by the user's code, perhaps with no ``learn`` and on a buffer filled by hand."""
        self._weight_versions = None
        if not hasattr(self, "_logger"):
            self._logger = Logger(None, [])
        self._update_learning_rate(self.policy.optimizer)
        plan = self._verify_plan()
        if not len(plan.replay):
            raise ValueError(
                "train needs transitions, and replay_buffer is empty. Call learn or replay_buffer.add first."
            )
        if self.scale_rewards and not self._reward_unit.count:
            buffer = plan.replay.buffer
            self._reward_unit.add_rewards(buffer.rewards[: buffer.size()].ravel().tolist())
        return plan

    def _get_recent_observations(self, plan: ExecutionPlan, window_size: int, max_count: int) -> PyTorchObs:
        replay = plan.replay
        window_size = min(window_size, len(replay))
        count = min(window_size, max_count)
        if isinstance(replay, IndexedReplay):
            indices = np.linspace(len(replay) - window_size, len(replay) - 1, count).astype(np.int64)
            batch = replay.get_batch(indices, 1, self.gamma)
        else:
            batch = replay.sample_batch(count, self.gamma, self._progress.rng)
        return map_arrays(partial(to_device, device=self.device), self._subtract_starts(batch).observations)

    def _subtract_starts(self, batch: Batch) -> Batch:
        if not self._spaces.has_starts:
            return batch
        batch = to_numpy(batch)
        before, after = (
            self.subtract_space_starts(batch.observations),
            self.subtract_space_starts(batch.next_observations),
        )
        return batch._replace(observations=before, next_observations=after)

    def _sample_indices(self, plan: ExecutionPlan, size: int, fraction_done: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of ``replay_indices``, and its importance weights.

        :param fraction_done: How many of this call's gradient steps will be done after this one.
        """
        progress, n_stored = self._progress, len(plan.replay)
        if not self.replay:  # consecutive updates slide through the new transitions, so that none is left out
            n_stored = max(n_stored - round((progress.steps - progress.updated_at) * (1 - fraction_done)), size)
        indices = self.replay_indices(n_stored, size, progress.rng)
        if "replay_indices" in plan.overrides.hooks:
            indices = hook_validation.validate_replay_indices(indices, size, n_stored)
        if plan.priorities is None:
            return indices, get_equal_weights(size)
        beta = self.priority_beta + (1 - self.priority_beta) * min(self.num_timesteps / max(progress.horizon, 1), 1.0)
        return indices, plan.priorities.compute_weights(indices, beta)

    def _get_return_settings(self) -> tuple[int, float]:
        """Return the current values of ``n_steps`` and ``gamma``, which may be annealed."""
        n_steps, gamma, horizon = self.n_steps, self.gamma, self._progress.horizon
        fraction = self.num_timesteps / (ANNEALING_FRACTION * horizon) if horizon else 1.0
        if self.initial_n_steps is not None:
            n_steps = round(rules.anneal_geometrically(self.initial_n_steps, n_steps, fraction))
        if self.initial_gamma is not None:
            gamma = 1 - rules.anneal_geometrically(1 - self.initial_gamma, 1 - gamma, fraction)
        return n_steps, gamma

    def _sample_batch(self, plan: ExecutionPlan, size: int, fraction_done: float) -> tuple[Batch, np.ndarray]:
        """Return a batch and its importance weights."""
        n_steps, gamma = self._get_return_settings()
        if plan.fused_sample:
            return plan.fused_sample(size, n_steps, gamma), get_equal_weights(size)
        if not isinstance(plan.replay, IndexedReplay):
            return plan.replay.sample_batch(size, gamma, self._progress.rng), get_equal_weights(size)
        indices, weights = self._sample_indices(plan, size, fraction_done)
        return plan.replay.get_batch(indices, n_steps, gamma), weights

    def _compute_targets(self, plan: ExecutionPlan, batch: Batch) -> tuple[Batch, Array]:
        """Return ``batch`` as the engine takes it, and the result of ``td_targets``."""
        converted = plan.engine.convert_batch(self._subtract_starts(batch))
        if self.distributional or not plan.calls_td_targets:
            return converted, plan.engine.compute_targets(converted, plan.settings)
        batch = to_numpy(batch)
        token = _CURRENT_BATCH.set((self, batch))
        try:
            targets = self.td_targets(batch)
        finally:
            _CURRENT_BATCH.reset(token)
        return converted, hook_validation.validate_targets(targets, len(batch.rewards), self.num_timesteps)

    def _compute_losses(
        self, q_values: th.Tensor, targets: th.Tensor, batch: Batch[th.Tensor]
    ) -> tuple[th.Tensor, list[th.optim.Optimizer]]:
        """Return the result of ``compute_loss``, and the optimisers of the other modules that it may train."""
        losses = self.compute_loss(q_values, targets, batch)
        if "compute_loss" not in self._plan.overrides.hooks:  # type: ignore[union-attr]
            return losses, []
        losses = hook_validation.validate_losses(losses, len(targets), self.num_timesteps)
        return losses, auxiliary.find_optimizers_to_step(vars(self), losses)

    def _get_reward_scale(self) -> th.Tensor | None:
        layer = find_layer(self.q_net.q_net, ScaleOutputs) if self.scale_rewards else None
        return None if layer is None else layer.unit

    def _run_fused_update(self, plan: ExecutionPlan, size: int, fraction_done: float) -> UpdateResult:
        """Do what ``LessonDQN._run_update`` does, in one call."""
        settings, indices, weights = plan.settings, None, None
        if size != settings.batch_size or self.initial_n_steps or self.initial_gamma is not None:
            n_steps, gamma = self._get_return_settings()
            settings = settings._replace(batch_size=size, n_steps=n_steps, gamma=gamma)
        if settings.prioritized or not settings.replay or "replay_indices" in plan.overrides.called_hooks:
            indices, weights = self._sample_indices(plan, size, fraction_done)
        return plan.fused.run_update(settings, self._progress.steps, indices, weights)  # type: ignore[union-attr]

    def _finish_update(self, plan: ExecutionPlan, loss: Scalar, errors: Array) -> None:
        if type(loss) is float and not math.isfinite(loss):  # an accelerator's loss is checked when it is logged
            metrics.check_loss(loss, self.num_timesteps)
        if plan.priorities is not None:
            plan.priorities.update_priorities(errors, self.priority_alpha)
        self._n_updates += 1
        if plan.overrides.hooks and self._verified_plan:
            self._resume_after_user_code()

    # Logging. While only this package's code runs, it is deferred until someone could read the logger.

    def _record_update(self, loss: Scalar, mean_q: Scalar) -> None:
        if type(loss) is not float and self._pending_update:
            loss = loss + 0 * self._pending_update[0]  # a NaN that has not been read yet must not be lost
        self._pending_update = loss, mean_q
        if self._verified_plan is None or self._verified_plan.overrides.hooks:
            self._record_metrics()

    def _record_metrics(self) -> None:
        record = self._logger.record
        record("rollout/exploration_rate", self.exploration_rate)
        if self._pending_update:
            (loss, mean_q), self._pending_update = self._pending_update, None
            metrics.check_loss(loss := float(loss), self.num_timesteps)
            if self._verified_plan:  # or else `_update_learning_rate` has recorded it
                record("train/learning_rate", self.policy.optimizer.param_groups[0]["lr"])
            record("train/n_updates", self._n_updates, exclude="tensorboard")
            record("train/loss", loss)
            record("train/mean_q", float(mean_q))
            if self.support is not None and self._plan:
                metrics.check_support(self._plan.engine.support_excess, self.support)

    def _reopen_logger(self, name: str, reset_num_timesteps: bool) -> bool:
        """Close the previous ``learn`` call's logger. Return whether a new one continues in its directory."""
        directory = self._progress.log_folder
        if hasattr(self, "_logger") and directory:
            self._logger.close()
        if reset_num_timesteps or not self.tensorboard_log or not directory:
            return False
        if logger := metrics.reopen_logger(directory, self.tensorboard_log, name, self.verbose):
            self._logger = logger
        return logger is not None

    def _write_final_logs(self, log_interval: int | None) -> None:
        if self._pending_update and math.isfinite(self._pending_update[0]):  # left by an exception
            self._record_metrics()
        self._pending_update = None
        if log_interval is not None and self.logger.name_to_value and self.ep_info_buffer is not None:
            metrics.dump_without_clearing(self.logger, self.dump_logs)
        flush_tensorboard(self.logger)

    # Saving and loading.

    def _excluded_save_params(self) -> list[str]:
        plans = "_plan", "_plan_key", "_verified_plan", "_callback_plan"
        return [
            *super()._excluded_save_params(),
            *plans,
            "_spaces",
            "_has_auto_device",
            "_pending_update",
            "_weight_versions",
        ]

    def get_parameters(self) -> dict[str, dict]:
        state_dicts = super().get_parameters()
        return state_dicts | {"policy": serialization.remove_compile_prefixes(state_dicts["policy"])}

    def set_parameters(
        self, load_path_or_dict: str | dict[str, Any], exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        state_dicts: Any = load_path_or_dict
        if not isinstance(state_dicts, dict):
            state_dicts = load_from_zip_file(state_dicts, load_data=False, device="cpu")[1]
        if "policy" in state_dicts:  # either side may have been through `torch.compile`
            keys = serialization.remove_compile_prefixes({key: key for key in self.policy.state_dict()})
            values = serialization.remove_compile_prefixes(state_dicts["policy"])
            state_dicts = state_dicts | {"policy": {keys.get(key, key): value for key, value in values.items()}}
        super().set_parameters(state_dicts, exact_match, device)

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does, but replace an earlier file only once the new one is complete."""
        stored = copy.copy(self)
        # The state is stored as dicts, so that the file names no class of this package.
        vars(stored).update(
            auxiliary.get_stored_auxiliaries(vars(self)),
            _format=FORMAT,
            _progress=vars(self._progress),
            _persistence=vars(self._persistence),
            _input_moments=self._input_moments.state_dict(),
            _reward_unit=self._reward_unit.state_dict(),
            _hooks=sorted(hook_validation.find_overrides(self, False).hooks),
        )
        if self.env is not None:
            stored.needs_vec_normalize = self._vec_normalize_env is not None and bool(self._vec_normalize_env.norm_obs)
        if statistics := get_training_statistics(self):  # of Gymnasium's normalising wrappers
            entry = {"timestep": self.num_timesteps, "statistics": statistics}
            vars(stored)[METADATA_ATTRIBUTE] = entry | {"vec_normalize": stored.needs_vec_normalize}
        if self.max_grad_norm is None:  # SB3's DQN cannot train with None
            stored.max_grad_norm = math.inf
        for group in self.policy.optimizer.param_groups:
            group.update({key: to_builtin(value) for key, value in group.items() if key != "params"})
        with serialization.open_destination(path, ".zip") as file, patch_sb3_serializer():
            DQN.save(stored, file, exclude, include)

    def _restore_state(self) -> bool:
        """Convert the dicts that ``load`` has put on the model. Return whether they include its generators."""
        attributes = vars(self)
        version = attributes.pop("_format", None)
        if version is not None or (self.num_timesteps and not self._progress.steps):
            migrate_attributes(attributes, version)
        factories: dict[str, Callable[[dict], object]] = {
            "_progress": lambda state: Progress(**state),
            "_persistence": lambda state: ActionRepeatExplorer(**state),
            "_input_moments": InputStatistics.from_state_dict,
            "_reward_unit": RewardScale.from_state_dict,
        }
        attributes |= {
            name: make(attributes[name]) for name, make in factories.items() if type(attributes[name]) is dict
        }
        attributes.pop("_optimizer_parameters", None)
        if self.max_grad_norm == math.inf:
            self.max_grad_norm = None  # type: ignore[assignment]
        return version is not None

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a file of this class or of SB3's DQN, leaving the global random generators as they were.

        :param kwargs: Settings to change, under the constructor's names.
        """
        for name in kwargs:
            check_name("setting", name, get_setting_names(cls) | {"exploration_rate"})
        stored = serialization.read_stored_data(path)
        custom_objects = serialization.find_custom_objects(path, {}) | (custom_objects or {})
        read_attributes = partial(serialization.unpickle_attributes, stored, custom_objects)
        fixed = {name: kwargs.pop(name) for name in list(kwargs) if name in SETTINGS and SETTINGS[name].shapes_network}
        required, derived = serialization.resolve_subclass_settings(cls, read_attributes, kwargs)
        kwargs |= derived | serialization.find_implied_changes(read_attributes, kwargs)

        def build_model(**arguments: Any) -> BaseDQN:  # The file is read on the CPU, before "auto" has been resolved.
            arguments |= {**required, "device": device}
            return cls(**arguments)

        build_model._wrap_env = cls._wrap_env  # type: ignore[attr-defined]
        with fork_rng(secrets.randbits(32), get_device(device)):
            env = maybe_make_env(env, verbose=0)  # type: ignore[arg-type]
            options = "cpu", custom_objects, print_system_info, force_reset
            model: Self = DQN.load.__func__(build_model, path, env, *options, **kwargs)  # type: ignore[attr-defined]
            if "seed" in kwargs:
                model.set_random_seed(model.seed)
        for name, value in fixed.items():
            if not np.array_equal(value, getattr(model, name)):
                raise ValueError(
                    f"{name}={value!r} does not fit the saved network, which has {name}={getattr(model, name)!r}. "
                    "Leave it out, or train a new model."
                )
        names = set(map(auxiliary.get_attribute_name, auxiliary.find_auxiliaries(vars(model)))) - kwargs.keys()
        auxiliary.restore_auxiliaries(vars(model), read_attributes({*names, "_optimizer_parameters"}), model.device)
        if model.ep_info_buffer is not None and model.ep_success_buffer is not None:
            model.ep_info_buffer = deque(model.ep_info_buffer, model._stats_window_size)
            model.ep_success_buffer = deque(model.ep_success_buffer, model._stats_window_size)
        return model

    def save_replay_buffer(self, path: File) -> None:
        """Save the buffer with its priorities and masks, and replace an earlier file only once the new is complete."""
        with serialization.open_destination(path, ".pkl") as file:
            super().save_replay_buffer(file)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Load a saved buffer. With ``truncate_last_traj``, its unfinished episodes count as truncated."""
        original = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            serialization.check_buffer(self.replay_buffer, self.n_envs, self.observation_space, self.action_space)  # type: ignore[arg-type]
            plan = self._verify_plan()
        except BaseException:
            self.replay_buffer = original
            raise
        if truncate_last_traj:
            plan.replay.truncate_episodes()
