"""What is measured. Rows are in order of importance, since a run may be stopped."""

import inspect
from typing import NamedTuple

import torch

from .styles import ALL_STYLES, STEP_STYLES, STYLES

OUR_EAGER = "ours_eager"  # on a CPU, this package without Numba
OUR_ATTENTION = "ours_attention"  # `accelerate` with layers=False
OUR_KERNELS = "ours_kernels"  # `accelerate` on a named backend, which no rule weighs
OUR_REVISION = "revision"  # this package as of the revision given to --against
REDUCE_OVERHEAD = "reduce_overhead"  # `torch.compile` in that mode, of the step that we replay
OURS = ("ours", OUR_EAGER, OUR_ATTENTION, OUR_KERNELS, OUR_REVISION)


class Shape(NamedTuple):
    name: str
    batch: int
    source: int
    key_width: int
    value_width: int  # unused by the dot score, whose keys are its values
    steps: int
    features: int = 32  # for the location score
    heads: int = 8  # for the scope "heads", which splits the widths among them


class Work(NamedTuple):
    scope: str  # a key of `workloads.BUILDERS`
    score: str  # "dot", "additive" or "location"; "none" without attention; in the layer sweep, the layer
    shape: Shape
    training: bool
    dtype: torch.dtype = torch.float32
    compiled: bool = True  # whether torch.compile is among the rivals

    @property
    def name(self) -> str:
        mode = "train" if self.training else "infer"
        precision = "fp32" if self.dtype == torch.float32 else "bf16"
        return f"{self.scope}-{self.score}-{self.shape.name}-{mode}-{precision}"

    @property
    def steps(self) -> int:
        return 1 if self.scope == "step" else self.shape.steps

    @property
    def uses_accelerate(self) -> bool:
        return self.scope in ("library", "style", "named_step", "no_loop", "vocabulary") or self.is_replayed

    @property
    def is_replayed(self) -> bool:
        return self.scope in ("replayed", "replay_host")

    @property
    def library(self) -> str | None:
        """The package that must be installed."""
        return self.shape.name.partition("_")[0] if self.scope == "library" or self.is_replayed else None

    @property
    def takes_a_revision(self) -> bool:
        """A method is left out, since release 0.2 cannot name one."""
        if self.scope == "named_step":
            return self.shape.name == "forecasting"
        return self.scope == "host" or (self.uses_accelerate and not self.is_replayed)

    def contestants(self, on_gpu: bool) -> list[str]:
        if self.is_replayed:
            return ["ours", "eager", *[REDUCE_OVERHEAD] * (self.scope == "replayed" and self.compiled)]
        if self.uses_accelerate:
            return self._accelerate_contestants(on_gpu)
        ours = ["ours"] if on_gpu or self.scope == "host" else ["ours", OUR_EAGER]
        if self.scope == "linear":
            return ["ours", "eager"]
        if self.scope == "lstm":
            return [*ours, "eager"]
        if self.scope in ("host", "translator"):
            return [*ours, "eager", "textbook"]
        names = [*ours, "eager"]
        if self.score == "dot" and self.scope != "halves":
            names.append("sdpa")
        if self.compiled:
            names.append("compile")
        graphed = [f"{name}+graph" for name in names] if on_gpu else []
        if self.scope == "model":
            names.append("textbook")
        return [*names, *graphed]

    def _accelerate_contestants(self, on_gpu: bool) -> list[str]:
        names = ["ours"]
        if on_gpu:
            names += [OUR_ATTENTION, OUR_KERNELS]
        elif self.scope == "library":
            names.append(OUR_EAGER)
        names.append("eager")
        if self.scope == "style" and self.compiled:
            names.append("compile")
        return names


def _style(name: str, score: str, training: bool) -> Work:
    """At the builder's default sizes."""
    parameters = inspect.signature(ALL_STYLES[name]).parameters
    sizes = [parameters[size].default for size in ("batch", "source", "width", "encoder_width", "steps")]
    return Work("style" if name in STYLES else "named_step", score, Shape(name, *sizes), training)


TEXTBOOK = Shape("textbook", 1, 3, 128, 128, 3)
SENTENCE = Shape("sentence", 64, 12, 256, 256, 12)
TRANSLATION = Shape("translation", 64, 50, 512, 512, 30)
SUMMARISATION = Shape("summarisation", 16, 400, 512, 512, 20)
TACOTRON = Shape("tacotron", 32, 160, 128, 512, 20)
SYNTHESIS = Shape("synthesis", 1, 160, 128, 512, 100)
SPEECH = Shape("speech", 8, 1000, 1024, 1024, 20, features=10)
LONG_ROW = Shape("long_row", 1, 4096, 512, 512, 20)
PAST_CACHE = Shape("past_cache", 64, 1000, 1024, 1024, 20)
LONG_SOURCE = Shape("long_source", 16, 1000, 256, 256, 20)
NARROW_KEYS = Shape("narrow_keys", 32, 400, 128, 512, 20)
SMALL_BATCH = Shape("small_batch", 8, 30, 512, 512, 30)
LARGE_BATCH = Shape("large_batch", 64, 30, 256, 256, 30)
PARAGRAPH = Shape("paragraph", 32, 200, 512, 512, 20)
WIDE_LAYER = Shape("wide", 16, 1, 1024, 1024, 30)
TINY = Shape("tiny", 2, 4, 16, 16, 32)
SWEEP = [Shape(f"sweep_{source}", 16, source, 512, 512, 10) for source in (50, 160, 500)]

_BOTH = (True, False)
_BF16 = torch.bfloat16
_HOST = [Work("host", "dot", TINY, training) for training in _BOTH]
_PIECES = [
    Work("lstm", "none", WIDE_LAYER, True),
    Work("linear", "none", WIDE_LAYER, True),
    Work("halves", "additive", TRANSLATION, True),
    *(Work("heads", "dot", TRANSLATION, training) for training in _BOTH),
]
_TACOTRON_2 = Shape("torchaudio", 16, 120, 128, 512, 32)
_SPEECHBRAIN = Shape("speechbrain", 8, 250, 1024, 512, 24)
_JOEYNMT = Shape("joeynmt", 32, 30, 512, 512, 30)
LIBRARIES = [
    Work("library", "location", _TACOTRON_2, True),
    Work("library", "location", _TACOTRON_2._replace(batch=1), False),
    *(Work("library", "location", _SPEECHBRAIN, training) for training in _BOTH),
    *(Work("library", score, _JOEYNMT, True) for score in ("additive", "dot")),
]
_DECODERS = [("location", _TACOTRON_2._replace(key_width=1024)), ("location", _SPEECHBRAIN), ("additive", _JOEYNMT)]
REPLAYED = [Work("replayed", score, shape, training) for training in _BOTH for score, shape in _DECODERS]
REPLAY_HOST = [
    Work("replay_host", score, Shape(shape.name, 2, 6, 16, 8, 100), training)
    for score, shape in _DECODERS
    for training in _BOTH
]
_SMALL_INFERENCE = [
    Work("library", score, Shape(f"joeynmt_batch_{batch}", batch, 30, 256, 256, 30), False)
    for score in ("additive", "dot")
    for batch in (1, 4)
]
_STYLE_SCORES = {
    "captioning": "additive",
    "concatenation": "additive",
    "text_recognition": "additive",
    "pointer_generator": "location",
    "espnet": "location",
    "fairseq": "dot",
    "tutorial": "additive",
    "synthesis": "location",
    "forecasting": "additive",
}
STYLED = [_style(name, _STYLE_SCORES[name], training) for name in (*STYLES, *STEP_STYLES) for training in _BOTH]
WITHOUT_ATTENTION = [
    *(Work("no_loop", "none", Shape(f"mlp_{width}", 32, 1, width, width, 1), True) for width in (256, 1024)),
    Work("no_loop", "none", Shape("mlp_1024_batch_1", 1, 1, 1024, 1024, 1), True),
    Work("no_loop", "none", Shape("transformer", 8, 32, 256, 256, 1), True),
    Work("vocabulary", "none", Shape("language_model", 32, 1, 256, 256, 12), True),
]
_TRANSLATOR = Work("translator", "dot", SENTENCE, True)

HEADLINE = [
    *REPLAYED,
    LIBRARIES[0],
    STYLED[0]._replace(compiled=False),  # compiling for a batch that shrinks would take the stage's time
    Work("loop", "dot", TRANSLATION, True, _BF16),
    Work("loop", "additive", TRANSLATION, True, _BF16),
    Work("loop", "location", TACOTRON, True, _BF16),
    *(Work("step", "dot", PAST_CACHE, False, dtype) for dtype in (_BF16, torch.float32)),
    Work("decoder", "dot", TRANSLATION, True, _BF16),
]

GPU = [
    *HEADLINE,
    *LIBRARIES[1:],
    _TRANSLATOR,
    *(Work("step", "dot", PAST_CACHE, True, dtype) for dtype in (_BF16, torch.float32)),
    Work("beam", "dot", TRANSLATION, False, _BF16),
    Work("model", "dot", LARGE_BATCH, True),
    *(work._replace(dtype=_BF16) for work in _PIECES),
    *(Work("step", "dot", shape, False, _BF16) for shape in (TEXTBOOK, TRANSLATION, SUMMARISATION, SPEECH, LONG_ROW)),
    Work("loop", "dot", TRANSLATION, True),
    Work("loop", "dot", TRANSLATION, False, _BF16),
    Work("loop", "dot", SPEECH, True, _BF16),
    Work("loop", "additive", SUMMARISATION, True),
    Work("loop", "location", SPEECH, True, _BF16),
    Work("step", "additive", SUMMARISATION, False, _BF16),
    Work("step", "location", TACOTRON, False),
    Work("decoder", "location", TACOTRON, True, _BF16),
    Work("beam", "additive", TRANSLATION, False),
    Work("model", "dot", TEXTBOOK, False),
    *(Work("loop", "dot", shape, True, _BF16) for shape in SWEEP),
    *_HOST,
]

# Smaller: nothing past the GPU's cache, and bf16 only without large matmuls, which many CPUs emulate.
CPU = [
    *LIBRARIES,
    *_SMALL_INFERENCE,
    *STYLED,
    *REPLAY_HOST,
    *WITHOUT_ATTENTION,
    *(Work("loop", "dot", shape, True) for shape in (TRANSLATION, LONG_SOURCE, SENTENCE, TEXTBOOK)),
    Work("stateless", "dot", TRANSLATION, True),
    Work("loop", "additive", NARROW_KEYS, True),
    *(Work("model", "dot", shape, True) for shape in (SMALL_BATCH, LARGE_BATCH, TEXTBOOK)),
    *_HOST,
    _TRANSLATOR,
    Work("loop", "dot", TRANSLATION, True, _BF16),
    Work("loop", "additive", TRANSLATION, True),
    Work("loop", "location", TACOTRON, True),
    *(Work("loop", score, TRANSLATION, False) for score in ("dot", "additive")),
    Work("loop", "dot", LONG_SOURCE, False),
    Work("loop", "location", TACOTRON, False),
    *(Work("loop", "location", SYNTHESIS, training) for training in _BOTH),
    *(Work("step", "dot", shape, False) for shape in (TRANSLATION, SUMMARISATION, SPEECH, LONG_ROW)),
    Work("step", "dot", TRANSLATION, True),
    Work("decoder", "dot", TRANSLATION, True),
    Work("decoder", "location", TACOTRON, True),
    Work("beam", "dot", SMALL_BATCH, False),
    Work("model", "dot", SMALL_BATCH, False),
    *_PIECES,
    *(Work("loop", "dot", shape, True) for shape in SWEEP),
]

_SMALL = Shape("small", 8, 40, 128, 256, 6, features=10)
QUICK = [
    Work("style", "additive", _SMALL._replace(name="captioning"), True, compiled=False),
    Work("loop", "dot", TRANSLATION, True, compiled=False),
    Work("loop", "dot", SENTENCE, False),
    *(Work("step", "dot", SENTENCE, training, _BF16, compiled=False) for training in _BOTH),
    Work("stateless", "dot", SENTENCE, True, compiled=False),
    *(Work("loop", score, _SMALL, True, compiled=False) for score in ("additive", "location")),
    Work("decoder", "location", _SMALL, True, compiled=False),
    Work("beam", "additive", _SMALL, False, compiled=False),
    *(work._replace(shape=_SMALL, compiled=False) for work in _PIECES[:4]),
    Work("model", "dot", TEXTBOOK, True, compiled=False),
    *_HOST,
    _TRANSLATOR,
    _SMALL_INFERENCE[0],
    REPLAY_HOST[-1],
    WITHOUT_ATTENTION[0],
    Work("vocabulary", "none", _SMALL, True),
]
