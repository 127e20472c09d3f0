"""This package computes attention. Start at `reference.py` for what it computes, and at `memory.py` for how."""

__all__: list[str] = []
