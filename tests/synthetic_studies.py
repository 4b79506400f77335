"""Write study directories from given scores, without planning or training."""

import itertools

from sb3_dqn_lessons import load_study
from sb3_dqn_lessons.experiments.studies.manifest import Manifest, Variant, format_sweep_name
from sb3_dqn_lessons.experiments.studies.records import RunRecord

SETTINGS = {"name": "toy", "env": "Toy", "total_episodes": 10, "score_greedy": False, "score_episodes": 5}


def make_record(variant, seed, score):
    """Return a run with five returns of 0 and then five of ``score``. If that is None, it fails after three."""
    returns = [0.0, 0.0, 0.0] if score is None else [0.0] * 5 + [score] * 5
    ends = list(range(5, 5 * len(returns) + 1, 5))
    record = RunRecord(variant, seed, score=score, returns=returns, ends=ends, steps=ends[-1], updates=1)
    if score is None:
        record.status, record.cause = "crashed", "synthetic failure"
    return record


def write_study(directory, scores, edit_record=None, variants=None, baseline=None, **variant_fields):
    """Store a study with these scores by variant, and open it. ``edit_record`` may change each record first."""
    manifest = Manifest(SETTINGS, baseline=baseline)
    for name, variant_scores in scores.items():
        fields = {"settings": SETTINGS, "seeds": list(range(len(variant_scores)))} | variant_fields
        fields |= (variants or {}).get(name, {})
        manifest.variants[name] = Variant(
            **fields, task=fields["settings"]["env"], trained_on=fields["settings"]["env"]
        )
        for seed, score in enumerate(variant_scores):
            record = make_record(name, seed, score if score is None else float(score))
            if edit_record:
                edit_record(record)
            record.write(directory)
    manifest.write(directory)
    return load_study(directory)


def write_sweep(directory, bases, vary, get_scores, **options):
    """Store a sweep of the settings in ``bases``. ``get_scores`` takes a base's name and the swept values."""
    variants, scores = {}, {}
    for base, combination in itertools.product(bases, itertools.product(*vary.values())):
        values = dict(zip(vary, combination, strict=True))
        labels = {key: str(value) for key, value in values.items()}
        name, swept = format_sweep_name(base, labels), {"variant": base, "values": values, "labels": labels}
        variants[name] = {"settings": SETTINGS | bases[base] | values, "swept": swept}
        scores[name] = get_scores(base, *combination)
    return write_study(directory, scores, variants=variants, **options)
