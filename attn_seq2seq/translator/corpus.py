"""Reading sentences and sentence pairs from text files."""

import csv
import hashlib
import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator

Pair = tuple[str, str]
PathLike = str | os.PathLike[str]

MAX_CHARACTERS = 400
DEFAULT_ENCODING = "utf-8-sig"
_TOO_LONG = f"a sentence over {MAX_CHARACTERS} characters"
_CSV_FIELD = re.compile(r'"(?:[^"]|"")*"')
_COLUMN_NAME = re.compile(
    r"(source|target|src|tgt|trg|input|output|text|sentence|translation|original|question|answer|from|to|column|col"
    r"|english|chinese|mandarin|french|german|spanish|italian|portuguese|russian|japanese|korean|arabic|hindi"
    r"|en|eng|zh|cn|cmn|zho|fr|fra|de|deu|es|spa|ru|rus|ja|jpn|英文|英语|中文|汉语|原文|译文)"
    r"([ _-]?(text|sentence|language|\d))?",
    re.IGNORECASE,
)


def read_lines(file: PathLike | int, encoding: str = DEFAULT_ENCODING) -> Iterator[str]:
    """The lines of a file or file descriptor, without their ends."""
    name = "standard input" if isinstance(file, int) else os.fspath(file)
    advice = f"{name} is not {encoding} text; name its encoding with --encoding, such as utf-16 or gbk"
    try:
        with open(file, encoding=encoding, closefd=not isinstance(file, int)) as lines:
            for line in lines:
                if "\0" in line:
                    raise ValueError(f"{advice} (it holds NUL characters)")
                yield line.rstrip("\n").replace("\ufeff", "")  # joined files leave a BOM in the middle
    except UnicodeError as error:
        raise ValueError(advice) from error
    except LookupError as error:
        raise ValueError(f"--encoding: {error}") from error


def tidy(sentence: str) -> str | None:
    """The sentence, composed and stripped; None if it is too long."""
    sentence = sentence.strip()
    if len(sentence) > 4 * MAX_CHARACTERS:  # composing cannot shrink it enough, so spend no time on it
        return None
    sentence = unicodedata.normalize("NFC", sentence)
    return sentence if len(sentence) <= MAX_CHARACTERS else None


def read_pairs(
    path: PathLike,
    encoding: str = DEFAULT_ENCODING,
    *,
    delimiter: str = "\t",
    quoted: bool | None = None,
    header: bool | None = None,
) -> list[Pair]:
    """(source, target) from the first two columns of each line. Unusable lines are skipped, with a warning.

    Args:
        quoted: Whether quote marks wrap fields, as in CSV, or belong to the text.
        header: Whether the first pair names the columns.

    Left as None, each is taken to be False, and a file that suggests otherwise is refused. With a delimiter
    other than a tab, `quoted` is taken to be True.
    """
    if len(delimiter) != 1:
        raise ValueError(f"--delimiter must be one character, got {delimiter!r}")
    if quoted is None and delimiter != "\t":
        quoted = True
    pairs: list[Pair] = []
    skipped: defaultdict[str, list[int]] = defaultdict(list)
    lines = read_lines(path, encoding)
    for number, fields in _csv_rows(path, lines, delimiter) if quoted else _plain_rows(lines, delimiter):
        sides = [tidy(field) for field in fields[:2]]
        if None in sides:
            skipped[_TOO_LONG].append(number)
        elif len(sides) == 2 and sides[0] and sides[1]:
            pairs.append((sides[0], sides[1]))
        elif any(field.strip() for field in fields):
            skipped["one column" if len(sides) == 1 else "an empty side"].append(number)

    report = "; ".join(
        f"{len(numbers)} with {cause} (line {', '.join(map(str, numbers[:5]))}{', ...' * (len(numbers) > 5)})"
        for cause, numbers in skipped.items()
    )
    if header:
        del pairs[:1]
    if not pairs:
        hint = "; if commas or semicolons part the columns, pass --delimiter" if "one column" in skipped else ""
        raise ValueError(f"{path} has no sentence pairs" + (f": skipped {report}{hint}" if report else ""))
    if quoted is None and _look_quoted([side for pair in pairs for side in pair]):
        raise ValueError(f"{path} seems to wrap fields in quote marks; pass --quoted, or --no-quoted if they are text")
    if header is None and all(_COLUMN_NAME.fullmatch(side) for side in pairs[0]):
        raise ValueError(f"{path} seems to start with a header, {pairs[0]}; pass --header, or --no-header to keep it")
    if report:
        warnings.warn(f"{path}: skipped {report}", stacklevel=2)
    return pairs


def _plain_rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    return enumerate((line.split(delimiter, 2) for line in lines), 1)


def _csv_rows(path: PathLike, lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # The csv module stops at a huge field; a shorter stand-in is skipped as too long, like any other.
    bounded = (line + "\n" if len(line) < csv.field_size_limit() else "x" * (MAX_CHARACTERS + 1) for line in lines)
    reader, first_line = csv.reader(bounded, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for fields in reader:
            yield first_line, fields
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {first_line}: bad quoting ({error}); --no-quoted reads quotes as text"
        ) from error


def _look_quoted(fields: list[str]) -> bool:
    """Whether a CSV writer could have made every quote mark, and had a reason to."""
    wrapped = [field for field in fields if '"' in field]
    if not wrapped or not all(_CSV_FIELD.fullmatch(field) for field in wrapped):
        return False
    with_commas = [field for field in fields if "," in field]
    return (
        len(wrapped) == len(fields)
        or any('""' in field for field in wrapped)
        or (bool(with_commas) and all('"' in field for field in with_commas))
    )


def hold_out(pairs: list[Pair], share: float) -> tuple[list[Pair], list[Pair]]:
    """(training, held out). All translations of a source go together, and the seed has no say in which."""
    sources = sorted({source.lower() for source, _ in pairs}, key=lambda text: hashlib.sha256(text.encode()).digest())
    held = set(sources[: int(share * len(sources))])
    return [pair for pair in pairs if pair[0].lower() not in held], [pair for pair in pairs if pair[0].lower() in held]
