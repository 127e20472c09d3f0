"""Bad input gets an error that names the argument, what it got and what it needs."""

import pytest
import torch

from attn_seq2seq import Additive, AttentionMemory, attend

ones = torch.ones
LOCATION = Additive(ones(8), feature_weight=ones(8, 3))


@pytest.mark.parametrize("backend_name", ["eager", "triton"])  # no launch is possible here, so none came first
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": ones(2, 8)}, r"keys must have shape \(B,S,K\), got \(2, 8\)"),
        ({"keys": ones(2, 1, 1, 5, 8)}, r"with heads, \(B,H,S,K\)"),
        ({"keys": [[1.0]]}, "keys must be a tensor, got list"),
        ({"keys": ones(2, 5, 8).long()}, "keys must be floating point .* got torch.int64"),
        ({"values": ones(2, 4, 8)}, r"values .* \(2, 5\) as in keys, got \(2, 4, 8\)"),
        ({"values": ones(2, 5, 8).half()}, "values is torch.float16 but keys are torch.float32"),
        ({"query": ones(3, 8)}, r"query .* batch B = 2 .* got \(3, 8\)"),
        ({"query": ones(2, 7)}, r"query .* width K = 8 .* got \(2, 7\)"),
        ({"query": ones(8)}, r"query must have shape \(B,K\) or \(B,N,K\)"),
        ({"query": ones(2, 8).half()}, "query is torch.float16 but keys are torch.float32"),
        ({"query": ones(2, 8, device="meta")}, "query is on meta, but must be on cpu"),
        ({"keep_mask": ones(2, 6).bool()}, r"keep_mask must have shape \(B,S\) = \(2, 5\) .* got \(2, 6\)"),
        ({"keep_mask": ones(2, 3, 5).bool()}, r"keep_mask must have shape .* got \(2, 3, 5\)"),
        ({"keep_mask": ones(2, 5)}, "keep_mask must be torch.bool, True where .* got torch.float32"),
        ({"keep_mask": ones(2, 5).long()}, "keep_mask must be torch.bool"),
        ({"lengths": [1.5, 2]}, "lengths must be integers, got torch.float32"),
        ({"lengths": [-1, 2]}, r"lengths must lie in 0..S = 0..5, got -1..2"),
        ({"lengths": torch.tensor([6, 2])}, "lengths must lie in .* got 2..6"),
        ({"lengths": [2]}, r"lengths must have shape \(B,\) = \(2,\), got \(1,\)"),
        ({"lengths": 3}, "lengths must be a tensor or a list of integers, got 3"),
        ({"scale": ones(())}, "scale must be a number, got Tensor"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"score": "dot"}, r"score must be Dot\(\) or Additive"),
        ({"score": Additive(ones(7))}, r"vector must have shape \(K,\) = \(8,\) .* got \(7,\)"),
        ({"score": Additive(ones(8).double())}, "vector is torch.float64 but keys are torch.float32"),
        ({"score": Additive(ones(8), bias=ones(2))}, "bias must have one element"),
        ({"score": Additive(ones(8), feature_weight=ones(3, 8))}, r"feature_weight must have shape \(K,F\)"),
        ({"score": LOCATION}, "every step needs features"),
        ({"score": LOCATION, "features": ones(2, 3, 5)}, r"features must have shape \(B,S,F\) = \(2, 5, 3\)"),
        ({"features": ones(2, 5, 3)}, "the score has no feature_weight"),
        ({"backend": "cuda"}, "backend must be 'auto', 'eager' or 'triton', got 'cuda'"),
    ],
)
def test_bad_arguments(backend_name, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attend(**{"query": ones(2, 8), "keys": ones(2, 5, 8), "backend": backend_name} | changes)


def test_bad_activation():
    with pytest.raises(ValueError, match="activation must be 'tanh' or 'relu', got 'gelu'"):
        Additive(ones(8), activation="gelu")


@pytest.mark.parametrize(
    ("index", "message"),
    [(0, "index must be a slice or a tensor"), ([2], "pick from 2 sources"), (ones(1, 1).long(), "one-dimensional")],
)
def test_bad_selection(index, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        AttentionMemory(ones(2, 5, 8)).select(index)
