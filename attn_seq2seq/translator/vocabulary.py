"""Text to token numbers, and back."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

PAD, UNKNOWN, START, END = range(4)
_SPECIALS = ("<pad>", "<unk>", "<s>", "</s>")
_MAX_TOKENS = 30_000
_WORD = re.compile(r" ?(?:\w+|\S)")  # a token keeps the space before it, so joining tokens restores the text


class Vocabulary:
    """`unit` is "word" or "char". A source's words are lower-cased; a target keeps its case."""

    def __init__(self, tokens: Sequence[str], unit: str, lowercase: bool) -> None:
        self.tokens, self.unit, self.lowercase = list(tokens), unit, lowercase
        self._numbers = {token: number for number, token in enumerate(self.tokens, len(_SPECIALS))}
        self._names = [*_SPECIALS, *self.tokens]

    @classmethod
    def build(cls, sentences: Sequence[str], unit: str, is_source: bool) -> "Vocabulary":
        if unit == "auto":
            unit = "word" if 2 * sum(" " in sentence for sentence in sentences) > len(sentences) else "char"
        lowercase = is_source and unit == "word"
        entries = cls([], unit, lowercase)._entries
        counts = Counter(token for sentence in sentences for token in entries(sentence))
        # Where they are few, a source's tokens seen only once stand in for the unknown ones it will meet.
        drop_rare = is_source and 20 * sum(count == 1 for count in counts.values()) < counts.total()
        kept = [token for token, count in counts.most_common(_MAX_TOKENS) if count > 1 or not drop_rare]
        return cls(kept, unit, lowercase)

    def __len__(self) -> int:
        return len(self._names)

    def split(self, sentence: str) -> list[str]:
        """The tokens, as typed."""
        text = " ".join(sentence.split())
        return list(text) if self.unit == "char" else _WORD.findall(" " + text)

    def _entries(self, sentence: str) -> list[str]:
        return [token.lower() for token in self.split(sentence)] if self.lowercase else self.split(sentence)

    def encode(self, sentence: str) -> list[int]:
        """Token numbers, ending with END."""
        return [self._numbers.get(token, UNKNOWN) for token in self._entries(sentence)] + [END]

    def names(self, numbers: Iterable[int]) -> list[str]:
        return [self._names[number] for number in numbers]

    def decode(self, numbers: Iterable[int]) -> str:
        return "".join(self.names(number for number in numbers if number != END)).strip()
