"""A worked application of `attn_seq2seq`: train a translator on sequence pairs, then use and score it.

It needs the `translator` extra.
"""

from .corpus import read_pairs
from .scoring import Scores, evaluate
from .settings import Settings
from .training import train
from .translation import Translation, Translator

__all__ = ["Scores", "Settings", "Translation", "Translator", "evaluate", "read_pairs", "train"]
