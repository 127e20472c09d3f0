"""Decoders in the styles of public ones, for `accelerate(model, attention=name)`.

Each keeps its original's ops, reshapes, masks and habits, wasteful or not. A builder takes `batch`, `source`, `steps`,
`width`, `encoder_width` and `words`; its defaults are the benchmark's sizes.
"""

from collections.abc import Callable

from . import (
    captioning,
    concatenation,
    espnet,
    fairseq,
    forecasting,
    pointer_generator,
    synthesis,
    text_recognition,
    tutorial,
)
from .style import KEY_PROJECTION, SCORES, WEIGHTED_SUM, Style

__all__ = ["ALL_STYLES", "KEY_PROJECTION", "SCORES", "STEP_STYLES", "STYLES", "WEIGHTED_SUM", "Style"]

# Those whose attention module is named.
STYLES: dict[str, Callable[..., Style]] = {
    "captioning": captioning.build,
    "concatenation": concatenation.build,
    "text_recognition": text_recognition.build,
    "pointer_generator": pointer_generator.build,
    "espnet": espnet.build,
    "fairseq": fairseq.build,
}
# Those whose whole step is named, or their whole loop.
STEP_STYLES: dict[str, Callable[..., Style]] = {
    "tutorial": tutorial.build,
    "synthesis": synthesis.build,
    "forecasting": forecasting.build,
}
ALL_STYLES = STYLES | STEP_STYLES
