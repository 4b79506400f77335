"""The counters and generators of a model's training."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Progress:
    """Saved with the model, so that a resumed run continues as if it had never stopped. The fields are stored keys.

    :param steps: Counted over every ``learn`` call, whatever ``reset_num_timesteps`` says, and so are ``episodes``.
    :param horizon: The budget that ``exploration_fraction`` refers to. It does not change when training resumes.
    :param updated_at: The ``steps`` at the last update.
    :param refill_until: A model that was loaded without its buffer makes no update until this step.
    :param target_copy_due: The target network is to be updated after this step's gradient update.
    :param log_folder: The TensorBoard directory, which a resumed run continues.
    :param rng: For exploration and replay.
    :param predict_rng: For ``predict``, so that a callback which calls it cannot change the run.
    """

    steps: int = 0
    episodes: int = 0
    horizon: int = 0
    updated_at: int = 0
    refill_until: int = 0
    target_copy_due: bool = False
    log_folder: str | None = None
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    predict_rng: np.random.Generator = field(default_factory=np.random.default_rng)
