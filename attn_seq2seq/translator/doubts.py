"""Signs that a table of pairs is not what it was read as. Each gets a message that names the option to settle it."""

import csv
import itertools
import json
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence

from .lines import PathLike, name_lines

_CSV_FIELD = re.compile(r'"(?:[^"]|"")*"')
_MAX_CELL_LINES = 20
_ID = re.compile(r"(?=\D*\d)[\w.:/#-]+|\w+://\S+", re.ASCII)
_LANGUAGE_CODE = re.compile(r"[a-z]{2,3}([_-][a-z]{2,4})?", re.IGNORECASE)
_FEW_VALUES = 10  # a column with no more is labels, however short the file
_MIN_ROWS_PER_LABEL = 20  # on average. Not tuned: Tatoeba's English-Chinese pairs have under 2 rows per source
_MIN_ROWS_FOR_LABELS = 50
_MAX_SOURCES_PER_TEXT = 4  # on average; a few sentences may share a translation
_COLUMN_NAME = re.compile(
    r"(source|target|src|tgt|trg|input|output|text|sentence|translation|original|question|answer|from|to|column|col"
    r"|english|chinese|mandarin|french|german|spanish|italian|portuguese|russian|japanese|korean|arabic|hindi"
    r"|en|eng|zh|cn|cmn|zho|fr|fra|de|deu|es|spa|ru|rus|ja|jpn|英文|英语|中文|汉语|原文|译文)"
    r"([ _-]?(text|sentence|language|\d))?",
    re.IGNORECASE,
)


def refusing_json(path: PathLike, lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        if _is_json(line.strip()):
            raise ValueError(
                f"{path} seems to be JSON; save its pairs with a tab between them, or as two aligned files"
            )
        yield line
        if line.strip():
            break
    yield from lines


def _is_json(line: str) -> bool:
    try:
        return line in ("[", "{") or (line.startswith(("[", "{")) and bool(json.loads(line)))
    except (ValueError, RecursionError):
        return False


def refuse_header(path: PathLike, first: tuple[str, str]) -> None:
    if all(_COLUMN_NAME.fullmatch(side) for side in first):
        raise ValueError(f"{path} seems to start with a header, {first}; pass --header, or --no-header to keep it")


def refusing_quoted_cells(path: PathLike, lines: Iterator[str]) -> Iterator[str]:
    ahead = deque(itertools.islice(lines, _MAX_CELL_LINES))
    for number in itertools.count(1):
        if not ahead:
            return
        if '"' in ahead[0] and _opens_a_cell(ahead):
            raise ValueError(
                f"{path}, line {number}: a quoted cell seems to hold a tab or a line break; "
                "pass --quoted, or --no-quoted if the quote marks are text"
            )
        yield ahead.popleft()
        ahead.extend(itertools.islice(lines, 1))


def _opens_a_cell(lines: deque[str]) -> bool:
    """One that holds a tab or a line break. A quotation over several lines leaves each with all its columns."""
    if not any(field[:1] == '"' and field.count('"') % 2 for field in lines[0].split("\t")):
        return False
    reader = csv.reader(lines, delimiter="\t", strict=True)
    try:
        width = len(next(reader))
    except csv.Error:
        return False
    return width > 1 and any(line.count("\t") + 1 != width for line in itertools.islice(lines, reader.line_num))


def refuse_quoted_fields(path: PathLike, fields: Sequence[str]) -> None:
    """If a CSV writer could have made every quote mark, and had a reason to."""
    wrapped = [field for field in fields if '"' in field]
    if not wrapped or not all(_CSV_FIELD.fullmatch(field) for field in wrapped):
        return
    with_commas = [field for field in fields if "," in field]
    if (
        len(wrapped) == len(fields)
        or any('""' in field for field in wrapped)
        or (with_commas and all('"' in field for field in with_commas))
    ):
        raise ValueError(f"{path} seems to wrap fields in quote marks; pass --quoted, or --no-quoted if they are text")


class Columns:
    """Whether the first two columns are the pair, judged by the rows that gave one."""

    def __init__(self) -> None:
        self._lines_by_width: defaultdict[int, list[int]] = defaultdict(list)
        self._widths_with_blanks: set[int] = set()
        self._ids = [0, 0]  # in each of the first two columns
        self._codes = [Counter[str](), Counter[str]()]
        self._example: Sequence[str] = ()
        self._wide_rows: list[tuple[str, ...]] = []  # those with three or more columns

    def add(self, number: int, fields: Sequence[str]) -> None:
        width = len(fields)
        self._widths_with_blanks.add(width)
        while not fields[width - 1].strip():
            width -= 1
        self._lines_by_width[width].append(number)
        if width <= 2:
            return
        row = tuple(field.strip() for field in fields[:width])
        self._wide_rows.append(row)
        for column, field in enumerate(row[:2]):
            if _ID.fullmatch(field):
                self._ids[column] += 1
            elif _LANGUAGE_CODE.fullmatch(field):
                self._codes[column][field] += 1
            else:
                continue
            if not self._example:
                self._example = fields

    def refuse_labels(self, path: PathLike) -> None:
        rows = sum(map(len, self._lines_by_width.values()))
        for column, (ids, codes) in enumerate(zip(self._ids, self._codes, strict=True), 1):
            has_codes = 2 * codes.total() > rows and 2 * len(codes) <= codes.total()  # short words do not repeat so
            if 2 * ids > rows or has_codes:
                raise _wrong_column(path, column, "language codes" if has_codes else "ids", self._example, "2,4")
        if len(self._wide_rows) >= _MIN_ROWS_FOR_LABELS and 2 * len(self._wide_rows) > rows:
            _refuse_repeated_values(
                path, self._wide_rows[1:]
            )  # the first may be a header, which would count as a value

    def irregular(self) -> str | None:
        by_width = self._lines_by_width
        if len(by_width) < 2 or len(self._widths_with_blanks) < 2:
            return None
        usual = max(sorted(by_width), key=lambda width: len(by_width[width]))
        others = sorted(number for width, numbers in by_width.items() if width != usual for number in numbers)
        return (
            f"most lines have {usual} columns and {len(others)} do not ({name_lines(others)}), so a sentence may have "
            "been cut at a delimiter inside it; if the first two columns are right, pass --columns 1,2"
        )


def _refuse_repeated_values(path: PathLike, rows: Sequence[tuple[str, ...]]) -> None:
    """Raise if the first or second column repeats as a domain, a prompt or a tag does, and a later one is free text."""
    values: defaultdict[int, set[str]] = defaultdict(set)  # by column
    for row in rows:
        for column, field in enumerate(row, 1):
            values[column].add(field)
    counts = {column: len(values[column]) for column in (1, 2)}
    most_labels = max(_FEW_VALUES, len(set(rows)) // _MIN_ROWS_PER_LABEL)
    labels = [column for column, count in counts.items() if count <= most_labels]
    if not labels:
        return
    label = min(labels, key=counts.__getitem__)  # an inflection table repeats its lemmas too
    texts = [column for column in values if column != label and _is_free_text(values[column], max(counts.values()))]
    # With no free text after the second column, many values that repeat are sources with many targets each.
    first_suspect = label + 1 if counts[label] <= _FEW_VALUES else 3
    if texts and texts[-1] >= first_suspect:
        if len(texts) > 2 and texts[0] in labels:
            del texts[0]
        suggestion = f"{texts[0]},{texts[1]}" if len(texts) > 1 else "2,3"
        raise _wrong_column(path, label, "labels", rows[0], suggestion)


def _is_free_text(values: set[str], sources: int) -> bool:
    """Whether a column is about as varied as that many sources, not counting ids and numbers."""
    texts = sum(any(map(str.isalpha, value)) and not _ID.fullmatch(value) for value in values)
    return texts > _FEW_VALUES and texts * _MAX_SOURCES_PER_TEXT >= sources


def _wrong_column(path: PathLike, column: int, content: str, example: Sequence[str], suggestion: str) -> ValueError:
    shown = ", ".join(f"{at}: {field[:30]!r}" for at, field in enumerate(example[:8], 1))
    return ValueError(
        f"column {column} of {path} seems to hold {content} ({shown}); "
        f"name the source's and the target's columns with --columns, such as --columns {suggestion}"
    )
