"""A score says how a query is compared with a key."""

from typing import NamedTuple

from torch import Tensor


class Dot(NamedTuple):  # torch.compile traces a NamedTuple as a default argument, but not a dataclass
    """The dot-product score is `query . key`."""


class Additive:
    """The additive score is `vector . activation(query + key + features @ feature_weight.T) + bias`.

    Args:
        vector: (K,), or (1,K) as `nn.Linear(K, 1)` stores it.
        bias: One element. It cannot change a softmax, and gets a zero gradient.
        feature_weight: (K,F), as `nn.Linear(F, K)` stores it. Every step must then pass `features`.
        activation: "tanh" or "relu".
    """

    def __init__(
        self,
        vector: Tensor,
        *,
        bias: Tensor | None = None,
        feature_weight: Tensor | None = None,
        activation: str = "tanh",
    ) -> None:
        if activation not in ("tanh", "relu"):
            raise ValueError(f"activation must be 'tanh' or 'relu', got {activation!r}")
        self.vector = vector
        self.bias = bias
        self.feature_weight = feature_weight
        self.activation = activation


Score = Dot | Additive
DOT = Dot()
