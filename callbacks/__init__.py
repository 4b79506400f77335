"""Callbacks for any Stable-Baselines3 algorithm."""

from .best_model import BestModelCallback, Evaluation
from .diagnosis import Diagnosis, DiagnosisCallback, Symptoms
from .evaluation import evaluate
from .health import Finding, HealthCallback
from .value_bias import ValueBias, ValueBiasCallback
from .wobble import Dip, WobbleCallback, WobbleReport, measure_wobble

__all__ = [
    "BestModelCallback",
    "Diagnosis",
    "DiagnosisCallback",
    "Dip",
    "Evaluation",
    "Finding",
    "HealthCallback",
    "Symptoms",
    "ValueBias",
    "ValueBiasCallback",
    "WobbleCallback",
    "WobbleReport",
    "evaluate",
    "measure_wobble",
]
