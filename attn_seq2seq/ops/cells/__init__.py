"""This package runs the layers of a loop. `gru.py` and `lstm.py` each define a cell, which `step.py` runs."""

__all__: list[str] = []
