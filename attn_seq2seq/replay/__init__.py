"""Record one step of a decoder, forward and backward, and replay it as CUDA graphs from the caller's own loop.

A graph reads and writes fixed addresses, and the next replay overwrites them. So a step takes three launches each way:

    forward     copy the inputs in; replay; copy out the results, and a *stash* of all that backward needs
    backward    copy in the stash and the results' gradients; replay; copy out the inputs' gradients, and the factors

Nothing stays in a graph's pool between replays, so graphs may run in any order and all shapes share their buffers.
What the steps of a loop share is copied in once, and work on that alone, such as a cast, is done once too.

The stash also holds the step's inputs. So any backward step can do without its graph, by running the step again on
plain ops. That serves a second derivative, a capture that fails, and the check of each graph's first replay.
"""

from .capture import WholeGraph, can_replay, has_graphs
from .carry import replaying
from .loop import ReplayLoop
from .replayer import Replayer
from .workspace import MAX_SHAPES

__all__ = ["MAX_SHAPES", "ReplayLoop", "Replayer", "WholeGraph", "can_replay", "has_graphs", "replaying"]
