"""The layers of a loop. `gru.py` and `lstm.py` are a cell each, which `step.py` runs; `linear.py` has no gates."""

__all__: list[str] = []
