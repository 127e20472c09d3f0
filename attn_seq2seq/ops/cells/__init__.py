"""Recurrent cells: `step.py` serves them all, and each other file is one cell."""

__all__: list[str] = []
