"""Scoring translations against their references."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from sacrebleu.metrics import BLEU, CHRF

from .corpus import Pair
from .translation import DEFAULT_BEAM, Translator

_HAN = re.compile(r"[\u3400-\u9fff]")


class Scores(NamedTuple):
    """Each of the first three runs from 0 to 100."""

    bleu: float
    chrf: float
    exact_match: float
    sources: int
    bleu_signature: str


def evaluate(translator: Translator, pairs: Sequence[Pair], beam: int = DEFAULT_BEAM) -> Scores:
    """Translate each distinct source once, and score it against all of its targets."""
    if not pairs:
        raise ValueError("there are no pairs to evaluate")
    references: defaultdict[str, list[str]] = defaultdict(list)
    for source, target in pairs:
        references[source].append(" ".join(target.split()))
    outputs = translator.translate(list(references), beam)
    streams: Any = list(zip_longest(*references.values()))  # sacrebleu takes None for a missing reference
    if 2 * sum(bool(_HAN.search(target)) for _, target in pairs) > len(pairs):
        bleu = BLEU(tokenize="zh")
    else:  # text without spaces would be one word per sentence
        bleu = BLEU(tokenize="13a" if 2 * sum(" " in target for _, target in pairs) > len(pairs) else "char")
    matches = sum(output in targets for output, targets in zip(outputs, references.values(), strict=True))
    return Scores(
        bleu=bleu.corpus_score(outputs, streams).score,
        chrf=CHRF().corpus_score(outputs, streams).score,
        exact_match=100 * matches / len(outputs),
        sources=len(outputs),
        bleu_signature=str(bleu.get_signature()),
    )
