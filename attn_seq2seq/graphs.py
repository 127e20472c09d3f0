"""Replaying one step of a loop as a CUDA graph."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

__all__: list[str] = []

Carry = TypeVar("Carry")
Output = TypeVar("Output")


def capture_step(
    advance: Callable[[Carry], tuple[Carry, Output]], carry: Carry
) -> Callable[[Carry], tuple[Carry, Output]]:
    """A function that goes on from `carry` as `advance` would. `advance` must have no side effects."""
    static = tree_map_only(Tensor, torch.clone, carry)
    buffers = [leaf for leaf in tree_leaves(static) if isinstance(leaf, Tensor)]
    with torch.cuda.device(buffers[0].device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            advance(static)  # kernels compile here, not during capture
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            # Cloned first: a result may be one of the buffers that are about to be overwritten.
            following, output = tree_map_only(Tensor, torch.clone, advance(static))
            results = [leaf for leaf in tree_leaves(following) if isinstance(leaf, Tensor)]
            for buffer, result in zip(buffers, results, strict=True):
                buffer.copy_(result)

    def replay(_: Carry) -> tuple[Carry, Output]:
        graph.replay()
        return static, tree_map_only(Tensor, torch.clone, output)

    return replay
