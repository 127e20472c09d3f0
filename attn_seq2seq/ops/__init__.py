"""This package holds the attention and cell operations. Their public names are exported by `attn_seq2seq`."""

__all__: list[str] = []
