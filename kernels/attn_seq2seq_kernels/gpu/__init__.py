"""The Triton kernels and their launchers: the only importer of Triton. Start at `forward.py`."""

__all__: list[str] = []
