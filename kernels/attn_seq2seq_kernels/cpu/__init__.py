"""The Numba kernels and their launchers: the only importer of Numba. Start at `forward.py`."""

__all__: list[str] = []
