"""Keep what a named step has fused so far, and issue the one warning that it may get."""

import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .plans import Plan

SCORES, WEIGHTED_SUM, KEY_PROJECTION = PARTS = "scores", "weighted sum", "key projection"
CHANGING_KEYS = "its keys or values change at every call"
NO_PATTERN = "it has no score or weighted sum of a known form"
NO_GPU = "it is not on an NVIDIA GPU, or lies within another capture"
MISS = object()  # what a call gives if no trace fits it
_CALLS_TO_JUDGE = 3  # keys show that they are steady only at their second call


class Findings:
    def __init__(self, whole: "Findings | None" = None) -> None:
        """Start with no findings. For a part of a named step, `whole` is that step's findings, and only those warn."""
        self.name = ""
        self.parts: set[str] = set()
        self.reason = NO_PATTERN  # why no attention is fused
        self._whole = whole
        self._has_attention = False  # even if that is too small to fuse
        self._empty_calls = 0
        self._may_warn = whole is None
        self._waiting_warning: str | None = None

    def for_a_part(self) -> "Findings":
        return Findings(self._whole or self)

    @property
    def has_a_half(self) -> bool:
        return not self.parts.isdisjoint((SCORES, WEIGHTED_SUM))

    def note(self, plan: "Plan", needs_attention: bool) -> None:
        """Note a traced call."""
        whole = self._whole or self
        if whole._has_attention and plan.parts <= self.parts:
            return
        self.parts |= plan.parts
        whole.parts |= plan.parts
        reasons = [plan.reasons[part] for part in (SCORES, WEIGHTED_SUM) if part in plan.reasons]
        whole._has_attention |= self.has_a_half or any(not reason.startswith(CHANGING_KEYS) for reason in reasons)
        self.reason = plan.near_miss or next(iter(reasons), NO_PATTERN)
        self._empty_calls += 1
        if needs_attention and self._empty_calls >= _CALLS_TO_JUDGE and not self._has_attention:
            self._warn(f"accelerate fuses no attention in {self.name}: {self.reason}")

    def note_refusal(self, reason: str, may_be_harmless: bool) -> None:
        """Note why the step cannot be traced. If that may be harmless, warn only once its parts show no attention."""
        self.reason = reason
        message = f"accelerate runs the own code of {self.name}, since {reason}"
        if may_be_harmless:
            self._has_attention = False
            self._waiting_warning = message
        else:
            self._warn(message)

    def note_own_code(self) -> None:
        """Note that a call has ended that ran the step's own code."""
        if self._waiting_warning is not None and not self._has_attention:
            self._warn(self._waiting_warning)

    def _warn(self, message: str) -> None:
        if self._may_warn:
            self._may_warn = False
            warnings.warn(message, stacklevel=2)
