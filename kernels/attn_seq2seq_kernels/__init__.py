"""The kernels behind `attn_seq2seq`. Internal: nothing here is public API.

Importing this package, `interface`, `rows` or `gpu.tiles` does not load Triton.
"""

__all__: list[str] = []
