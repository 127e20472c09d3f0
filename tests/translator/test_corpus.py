"""Files as people really save them."""

import csv
import gzip
import io
import itertools
import unicodedata

import pytest

from attn_seq2seq.translator import read_pairs
from attn_seq2seq.translator.corpus import hold_out
from attn_seq2seq.translator.lines import MAX_CHARACTERS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PAIRS = [("Hi, Zoé.", "嗨。"), ('"Run," he said.', "“跑”，他说。"), ("One\u2028line", "一行"), ("Go; now", "走")]
LINES = ["\t".join(pair) for pair in PAIRS]
CLEAN = "\n".join(LINES) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(text, saved_as="utf-8", **options):
        (tmp_path / "pairs").write_bytes(text.encode(saved_as))
        return read_pairs(tmp_path / "pairs", **options)

    return read


def as_csv(**options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(PAIRS)
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        "\n\ufeff".join(LINES),
        "\r\n".join(LINES),
        "\r".join(LINES),
        "{}\r{}\r\n{}\n{}".format(*LINES),
        "\n\n\t\t\n \n".join(LINES),
        CLEAN.replace("\t", " \t\u3000").replace("\n", "  \n "),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace("\n", "\tCC-BY 2.0\tmore\n"),
    ],
    ids=["clean", "BOM", "BOM inside", "CRLF", "CR", "mixed", "blank", "spaces", "decomposed", "more columns"],
)
def test_the_same_pairs_without_a_warning(read, text):
    assert read(text) == PAIRS


@pytest.mark.parametrize(
    ("text", "option", "settled"),
    [
        (as_csv(delimiter="\t", quoting=csv.QUOTE_ALL), "--quoted", {"quoted": True}),
        (as_csv(delimiter="\t"), "--quoted", {"quoted": True}),
        (as_csv(), "--delimiter", {"delimiter": ","}),
        (as_csv(delimiter=";"), "--delimiter", {"delimiter": ";"}),
        ("English\tChinese\n" + CLEAN, "--header", {"header": True}),
        ("source_text\tTarget\n" + CLEAN, "--header", {"header": True}),
    ],
    ids=["all quoted", "spreadsheet", "commas", "semicolons", "languages", "column names"],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, text, option, settled):
    with pytest.raises(ValueError, match=option):
        read(text)
    assert read(text, **settled) == PAIRS


def test_what_looks_like_markup_can_be_kept_as_text(read):
    assert read('"a"\t"b"\n', quoted=False) == [('"a"', '"b"')]
    assert read("English\t英语\n", header=False) == [("English", "英语")]


def test_unbalanced_csv_quotes_name_their_line(read):
    with pytest.raises(ValueError, match="line 2: bad quoting"):
        read('a,b\n"c,d\ne,f\n', delimiter=",")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "gb18030"])
def test_other_encodings(read, encoding):
    with pytest.raises(ValueError, match="--encoding"):
        read(CLEAN, encoding)
    assert read(CLEAN, encoding, encoding=encoding) == PAIRS


def test_an_unknown_encoding(read):
    with pytest.raises(ValueError, match="--encoding: unknown encoding"):
        read(CLEAN, encoding="klingon")


@pytest.mark.parametrize("quoted", [None, True])
def test_unusable_lines_are_skipped_and_counted(read, quoted):
    longest = "x" * MAX_CHARACTERS
    text = f"A title\na\tb\n\tb\nc\t\n{longest}x\tb\n{longest}\tb\na\t{'y' * 5_000_000}\n"
    report = r"1 with one column \(line 1\); 2 with an empty side \(line 3, 4\); 2 with a sentence over 400 .*5, 7\)"
    with pytest.warns(UserWarning, match=report):
        assert read(text, quoted=quoted) == [("a", "b"), (longest, "b")]


@pytest.mark.parametrize("text", ["", "\n\n", "a\t\n"])
def test_nothing_left_is_an_error(read, text):
    with pytest.raises(ValueError, match="no sentence pairs"):
        read(text)


def test_a_source_is_held_out_with_all_its_translations():
    pairs = [(f"{word} {number}", word) for number in range(100) for word in ("go", "Go")]
    training, held = hold_out(pairs, 0.04)
    assert len(held) == 8 and sorted(training + held) == sorted(pairs)
    assert not {source.lower() for source, _ in training} & {source.lower() for source, _ in held}


def table(*columns):
    """A row for each pair. A column is 0 or 1 for its sides, or a pattern for the row's number."""
    rows = [[pair[at] if at in (0, 1) else at.format(number) for at in columns] for number, pair in enumerate(PAIRS)]
    return "".join("\t".join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("text", "cause", "columns"),
    [
        (table("127{}", 0, "59{}", 1), "column 1 .* ids \\(1: '1270', 2: 'Hi, Zoé.', 3: '590', 4: '嗨。'\\)", (2, 4)),
        (table(0, "doc-a.{}", 1), "column 2 .* ids", (1, 3)),
        (table("1.0{}", 1, 0), "column 1 .* ids", (3, 2)),
        (table("eng", "cmn_Hans", 0, 1), "column 1 .* language codes", (3, 4)),
        (table(0, "zh-CN", 1), "column 2 .* language codes", (1, 3)),
    ],
)
def test_ids_or_language_codes_in_the_first_columns(read, text, cause, columns):
    with pytest.raises(ValueError, match=f"{cause}.*--columns"):
        read(text)
    assert read(text, columns=columns) == PAIRS
    assert read(text, columns=(1, 2)) == [tuple(line.split("\t")[:2]) for line in text.split("\n")[:-1]]


def test_columns_that_are_not_in_doubt(read):
    assert read("1024\tten twenty-four\t\n7\tseven\n") == [("1024", "ten twenty-four"), ("7", "seven")]
    assert read("go\tva\tCC\nbe\tsois\tCC\nsee\tvu\t\n") == [("go", "va"), ("be", "sois"), ("see", "vu")]


def labelled(pattern, rows=50, labels=2):
    """A row for each number. `pattern` has spaces for tabs."""
    lines = []
    for number in range(rows):
        fields = {
            "label": f"<{'abcdefghijk'[number % labels]}>",
            "source": f"It is {number}.",
            "target": f"是{number}。",
            "author": f"by no. {number % 12}",
            "id": f"doc-{number}",
            "time": f"2020-01-01 10:{number}",
            "blank": "",
        }
        lines.append("\t".join(fields[name] for name in pattern.split()) + "\n")
    return "".join(lines)


@pytest.mark.parametrize(
    ("text", "column", "columns"),
    [
        (labelled("label source target"), 1, (2, 3)),
        (labelled("source label target", labels=10), 2, (1, 3)),
        (labelled("label label source target", labels=1), 1, (3, 4)),
        (labelled("label source label"), 1, (2, 3)),
        (labelled("source label target") * 9, 2, (1, 3)),
        ("domain\tleft\tright\n" + labelled("label source target", labels=10), 1, (2, 3)),
    ],
    ids=["first", "middle", "both", "a prompt and a class", "repeated rows", "under a header"],
)
def test_a_label_before_free_text(read, text, column, columns):
    advice = "--columns {},{}$".format(*columns)
    with pytest.raises(ValueError, match=rf"column {column} .* labels \(1: .*'It is \d\.'.*{advice}"):
        read(text)
    assert len(read(text, columns=columns)) == len(read(text, columns=(1, 2))) == text.count("\n")


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("label source", {}),
        ("source label", {}),
        ("label source blank", {}),
        ("source target label", {}),
        ("source label label", {}),
        ("source label author", {"rows": 60}),
        ("source label id", {}),
        ("source label time", {}),
        ("label source target", {"rows": 49}),
        ("label source target", {"labels": 11}),
    ],
    ids=str,
)
def test_labels_that_are_not_in_doubt(read, pattern, options):
    text = labelled(pattern, **options)
    assert read(text) == [tuple(line.split("\t")[:2]) for line in text.splitlines()]


def word(number):
    return "".join("bdfgklmnpr"[int(digit)] + "a" for digit in f"{number:05}")


def inflections(pattern, tags, rows=10_000, whole_paradigms=True, endings=None):
    """A row for each tag of each lemma, or for one tag of each. `pattern` has spaces for tabs."""
    lines = []
    for number in range(rows):
        tag = number % tags
        lemma = word(number // tags if whole_paradigms else number)
        fields = {"lemma": lemma, "tags": f"V;{word(tag).upper()}", "form": lemma + word(tag % (endings or tags))}
        lines.append("\t".join(fields[name] for name in pattern.split()) + "\n")
    return "".join(lines)


@pytest.mark.parametrize(
    ("pattern", "options", "column", "columns"),
    [
        ("lemma tags form", {"tags": 16}, 2, "1,3"),
        ("lemma tags form", {"tags": 40}, 2, "1,3"),
        ("lemma tags form", {"tags": 40, "endings": 5}, 2, "1,3"),
        ("lemma tags form", {"tags": 300, "whole_paradigms": False}, 2, "1,3"),
        ("lemma tags form", {"tags": 16, "rows": 400}, 2, "1,3"),
        ("tags lemma form", {"tags": 40}, 1, "2,3"),
    ],
    ids=str,
)
def test_the_tags_of_an_inflection_table(read, pattern, options, column, columns):
    text = inflections(pattern, **options)
    with pytest.raises(ValueError, match=rf"column {column} .* labels \(1: .*--columns {columns}$"):
        read(text)
    assert len(read(text, columns=(1, 3))) == text.count("\n")


@pytest.mark.parametrize("pattern", ["lemma form tags", "lemma tags"])
def test_inflections_that_are_not_in_doubt(read, pattern):
    assert len(read(inflections(pattern, tags=40))) == 10_000


@pytest.mark.parametrize(("translations", "copies"), [(15, 1), (2, 30)])
def test_repeated_sources_before_a_column_of_credits_are_not_labels(read, translations, copies):
    lines = [f"It is {number // translations}.\t是{number}。\tCC-BY, by no. {number}\n" for number in range(600)]
    assert len(read("".join(lines) * copies)) == 600 * copies


def test_tabs_inside_some_sentences_do_not_put_two_columns_in_doubt(read):
    with pytest.warns(UserWarning, match="most lines have 2 columns"):
        assert len(read(labelled("label source", rows=100) + labelled("label source target"))) == 150


@pytest.mark.parametrize("columns", [(0, 1), (2, 2), (1,), (1, 2, 3), "12", (1.0, 2), 2])
def test_bad_columns(read, columns):
    with pytest.raises(ValueError, match="--columns must be two different numbers"):
        read(CLEAN, columns=columns)


@pytest.mark.parametrize("more", ["", "\tCC-BY"])
def test_a_tab_inside_some_sentences(read, more):
    text = (f"a b\tc{more}\n" * 49 + f"a\tb\tc{more}\n") * 2
    with pytest.warns(UserWarning, match=r"2 do not \(line 50, 100\).*--columns"):
        assert read(text)[48:50] == [("a b", "c"), ("a", "b")]
    assert len(read(text, columns=(1, 2))) == 100


def test_one_side_of_a_corpus(read):
    text = ("A sentence.\n" * 499 + "With\ta tab.\n") * 2
    with pytest.raises(ValueError, match=r"2 pairs but 998 lines with one column.*targets' file"):
        read(text)


@pytest.mark.parametrize("cell", ["a\tb", "a\nb", 'a "b"\n\nc'])
@pytest.mark.parametrize("in_source", [True, False])
def test_a_spreadsheets_cell_with_a_tab_or_a_line_break(read, cell, in_source):
    pairs = [("x", "y"), (cell, "z") if in_source else ("z", cell), ("v", "w")]
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(pairs)
    with pytest.raises(ValueError, match=r"line 2: a quoted cell.*--quoted"):
        read(text.getvalue())
    assert read(text.getvalue(), quoted=True) == pairs


def test_a_quotation_over_two_lines_is_text(read):
    assert read('"I came.\t我来了。\nI saw."\t我看见。\n') == [('"I came.', "我来了。"), ('I saw."', "我看见。")]


def test_gzip(tmp_path):
    path = tmp_path / "pairs.tsv.gz"
    packed = gzip.compress(CLEAN.encode("utf-8-sig"))
    path.write_bytes(packed)
    assert read_pairs(path) == PAIRS
    for content in (packed[:-20], packed[:12] + b"\xff" * 40, CLEAN.encode()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole gzip file"):
            read_pairs(path)


@pytest.mark.parametrize("text", ['{"en": "a", "zh": "b"}\n' * 3, '["a", "b"]\n', '[\n {"en": "a"}\n]'])
@pytest.mark.parametrize("delimiter", "\t,")
def test_json(read, text, delimiter):
    with pytest.raises(ValueError, match="seems to be JSON"):
        read(text, delimiter=delimiter)
    assert read('{"a": 1}\tone\n') == [('{"a": 1}', "one")]


@pytest.fixture
def aligned(read, tmp_path):
    def aligned(sources, targets, **options):
        (tmp_path / "targets").write_bytes(targets.encode())
        return read(sources, target_path=tmp_path / "targets", **options)

    return aligned


@pytest.mark.parametrize(
    "ends", list(itertools.product(["\n\n\n", "\r\r\r", ["\r\n", "\r", "\n"], ["\n", "\n", ""]], repeat=2))
)
def test_aligned_files_hold_whole_sentences(aligned, ends):
    sides = (["\ufeffsource", '"a\tb"', "1,2"], ["target", '{"c": 1}', "3"])
    texts = ["".join(map(str.__add__, side, end)) for side, end in zip(sides, ends, strict=True)]
    assert aligned(*texts) == [("source", "target"), ('"a\tb"', '{"c": 1}'), ("1,2", "3")]


def test_aligned_files_never_shift(aligned):
    with pytest.warns(UserWarning, match=r"1 with an empty side \(line 2\)"):
        assert aligned("a\n\n\nc\n", "A\nB\n\nC\n") == [("a", "A"), ("c", "C")]
    with pytest.warns(UserWarning, match=r"carriage return .*line 1, 3"):
        assert aligned("a\rz\nb\nc\n", "A\nB\nC\rZ\n") == [("a z", "A"), ("b", "B"), ("c", "C Z")]
    assert aligned("a\n\n \n", "A") == [("a", "A")]
    with pytest.raises(ValueError, match=r"has 3 lines and .*targets has 2"):
        aligned("a\nb\nc\n", "A\nB\n")


@pytest.mark.parametrize("option", [{"columns": (1, 2)}, {"delimiter": ","}, {"quoted": True}, {"header": True}])
def test_aligned_files_have_no_columns(aligned, option):
    with pytest.raises(ValueError, match=f"--{next(iter(option))} is for a table"):
        aligned("a\n", "b\n", **option)
