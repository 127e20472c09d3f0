"""Files as people really save them."""

import csv
import io
import unicodedata
import warnings

import pytest

from attn_seq2seq.translator import read_pairs
from attn_seq2seq.translator.corpus import MAX_CHARACTERS, hold_out
from attn_seq2seq.translator.vocabulary import UNKNOWN, Vocabulary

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
    with warnings.catch_warnings():
        warnings.simplefilter("error")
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


@pytest.mark.parametrize(
    ("sentences", "unit"),
    [(["Don't pay $5.50, Zoé!", "<s> is (just) text"], "word"), (["我有 2 只猫。", "你好", "嗨"], "char")],
)
def test_tokens_join_back_into_the_text(sentences, unit):
    vocabulary = Vocabulary.build(sentences, "auto", is_source=False)
    assert vocabulary.unit == unit
    assert [vocabulary.decode(vocabulary.encode(sentence)) for sentence in sentences] == sentences
    assert vocabulary.encode("ω")[0] == UNKNOWN
