"""Time-limit wrappers for Gymnasium."""

from .audit import TimeLimitAudit, audit_time_limit
from .finite_horizon import FiniteHorizon
from .truncation import TimeLimitAsTruncation, TruncationAsTermination

__all__ = ["FiniteHorizon", "TimeLimitAsTruncation", "TimeLimitAudit", "TruncationAsTermination", "audit_time_limit"]
