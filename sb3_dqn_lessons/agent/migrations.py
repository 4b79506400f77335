"""Convert the attributes of an older model file to the current format."""

from typing import Any

from ..callbacks.support.files import check_format_version

FORMAT = 3

_FORMAT_1_PROGRESS_KEYS = {
    "_steps_lived": "steps",
    "_episodes_lived": "episodes",
    "_horizon": "horizon",
    "_updated_at": "updated_at",
    "_refill_until": "refill_until",
    "_target_copy_due": "target_copy_due",
    "_log_folder": "log_folder",
    "_rng": "rng",
    "_predict_rng": "predict_rng",
}
_FORMAT_1_DERIVED_KEYS = "_first_action", "_n_actions", "_first_observation", "_plain_shape", "_engine_checked_at"


def migrate_attributes(attributes: dict[str, Any], version: int | None) -> None:
    """Update, in place, the attributes that SB3's ``load`` has put on a model.

    :param version: The file's ``_format``, or ``None`` for a file of SB3's own DQN.
    """
    if version is None:
        steps, episodes, horizon = (attributes[name] for name in ("num_timesteps", "_episode_num", "_total_timesteps"))
        attributes["_progress"] = {"steps": steps, "episodes": episodes, "horizon": horizon, "updated_at": steps}
        attributes["needs_vec_normalize"] = None  # it does not say
        return
    check_format_version("This model", version, FORMAT)
    if version < 2:
        keys = _FORMAT_1_PROGRESS_KEYS.items()
        attributes["_progress"] = {new: attributes.pop(old) for old, new in keys if old in attributes}
        attributes["needs_vec_normalize"] = attributes.pop("_saw_normalized", False)
        attributes["scale_inputs"] = "warm-up" if attributes["scale_inputs"] else False  # the only kind that it had
        for name in _FORMAT_1_DERIVED_KEYS:
            attributes.pop(name, None)
    if version < 3:  # `dueling` and `distributional` put an nn.Linear in place of an output layer of any class
        attributes["_has_plain_output_layer"] = True
