"""TensorFlow Text's ops. The answers are TensorFlow Text's, unless a test works them out."""

import pickle
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from devices.dtypes import INT64, STRING, UINT8
from devices.errors import Code, Error
from devices.kernels.characters import Characters
from devices.kernels.regexes import compiled
from devices.kernels.scanning import scanner_of
from devices.kernels.text import memo
from devices.kernels.text.sentencepiece import SentencePiece, model_proto
from tests.kernels.calling import call
from tests.kernels.damage import damaged, seeded
from tests.kernels.samples import ints, refused

with np.load(Path(__file__).parent / "data" / "tokenizers.npz") as archive:
    MODELS = dict(archive)
WORDPIECES = "[UNK] un ##aff ##able ##a a , 東 é ##é".split()
NO, YES = np.False_, np.True_

# Characters of every width and class, and bytes that are no character.
PARTS = [*map(str.encode, "ab0 ,\n\0é\u0301東\u3000🙂"), b"\xff", b"\xe2\x82"]
batches = st.lists(st.lists(st.sampled_from(PARTS), max_size=8).map(b"".join), max_size=4)


def texts(*items):
    return np.array([item.encode() if isinstance(item, str) else item for item in items], STRING)


def scalar(string):
    return texts(string).reshape(())


def decoded(values):
    return [v.decode(errors="backslashreplace") if type(v) is bytes else v for v in values.tolist()]


def rows(splits, *columns):
    found = [[decoded(column[a:b]) for a, b in pairwise(splits)] for column in columns]
    return found if len(found) > 1 else found[0]


def test_case_folding_keeps_malformed_bytes():
    folded = call("CaseFoldUTF8", texts("Straße ﬁ É", b"A\xffB\xc3\x89", "", "AB"))
    assert decoded(folded) == ["strasse fi é", r"a\xffbé", "", "ab"]


def test_normal_forms():
    forms = {"NFC": "éﬁé", "nfd": "e\u0301ﬁe\u0301", "NFKC": "éfié", "NFKD": "e\u0301fie\u0301"}
    for form, want in forms.items():
        assert decoded(call("NormalizeUTF8", texts("e\u0301ﬁé"), normalization_form=form)) == [want]
    with refused("'NFX' is none of"):
        call("NormalizeUTF8", texts("a"), normalization_form="NFX")


def test_an_offset_inside_a_changed_part_gives_its_end_in_the_source():
    _, maps = call("NormalizeUTF8WithOffsetsMap", texts("e\u0301ﬁx"), normalization_form="NFKC")
    found = call(
        "FindSourceOffsets", call("Reshape", maps, ints([1, -1])), np.arange(6), np.int64([0, 6])
    )
    assert found.tolist() == [0, 3, 3, 6, 6, 7]
    with refused("1 maps, but 2 rows"):
        call("FindSourceOffsets", maps, np.arange(6), np.int64([0, 3, 6]))


def regex_split(items, pattern, kept):
    *columns, splits = call("RegexSplitWithOffsets", items, scalar(pattern), scalar(kept))
    return rows(splits, *columns)


def test_splitting_at_a_pattern():
    assert regex_split(texts("é,  b!", "", "x"), r"(\s+|\p{P})", r"(\p{P})") == [
        [["é", ",", "b", "!"], [], ["x"]],
        [[0, 2, 5, 6], [], [0]],
        [[2, 3, 6, 7], [], [1]],
    ]
    assert regex_split(texts("a--b-c", "--"), "(--)", "(--)")[0] == [["a", "--", "b-c"], ["--"]]
    with refused("matches without a delimiter"):
        regex_split(texts("abc"), "(x*)", "")


@seeded
@given(batches, st.sampled_from([r"\s", r"\s+|\pP", r"[^a-z]+", r"\p{Han}|[,0]|\x{301}", "é+|a"]))
def test_a_pattern_of_classes_matches_as_any_other_does(items, pattern):
    items, general = texts(*items), f"(?:{pattern})"
    assert regex_split(items, f"({pattern})", ",") == regex_split(items, f"({general})", ",")
    for rewrite in b"", b"_", "<é>".encode():
        replace = partial(call, "StaticRegexReplace", items, rewrite=rewrite)
        assert (
            replace(pattern=pattern.encode()).tolist() == replace(pattern=general.encode()).tolist()
        )


_ATOMS = st.sampled_from([*"ab é", r"\s", r"\pL", r"[^a\s]", r"\]", r"\\", "-", r"\p{Han}", r"\^"])
_BRANCH = st.lists(st.tuples(_ATOMS, st.sampled_from(["", "", "?", "+"])), min_size=1, max_size=3)


@seeded
@given(
    st.lists(st.text("aab  é\n中]\\-^\0\U0010ffff", max_size=12), min_size=1, max_size=4),
    st.lists(_BRANCH.map(lambda items: "".join(map("".join, items))), min_size=1, max_size=4),
)
def test_a_scanner_finds_the_matches_that_re2_does(items, branches):
    pattern, items = "|".join(branches).encode(), [item.encode() for item in items]
    assume(scanner := scanner_of(pattern))
    bases = np.cumsum([0, *map(len, items)])
    wanted = [
        (base + match.start(), base + match.end())
        for base, item in zip(bases, items, strict=False)
        for match in compiled(pattern).finditer(item)
    ]
    assert [*zip(*scanner.matches(Characters(items)), strict=True)] == wanted


@pytest.mark.parametrize("last", ["", "x", " " * 100_000 + "x", b"\xff b"])
def test_a_batch_is_split_at_many_matches_as_each_of_its_strings_is(last):
    pattern = r"('s|\s+[\n६]| ?\p{L}+| ?\p{N}+|[,.])"
    items = [*(f"It's {n} o'clock,  é中 \n६ now!" * (n % 3) for n in range(60)), last]
    alone = [regex_split(texts(item), f"(?:{pattern})", r" ?\pL+") for item in items]
    wanted = [[result[part][0] for result in alone] for part in range(3)]
    assert regex_split(texts(*items), pattern, r" ?\pL+") == wanted


@pytest.mark.parametrize("pattern", [b"a?", b"a|", b"a+b+c", b"(ab)+", b"a$", b"a+?", b"(?i)a"])
def test_a_pattern_that_python_may_match_otherwise_or_slowly_has_no_scanner(pattern):
    assert scanner_of(pattern) is None


def test_splitting_at_white_space():
    spaces = (1 << 9 | 1 << 32 | 1 << 0x3000).to_bytes(2000, "little")
    items = texts(" é\tb ", "", "a\u3000b")
    tokens, splits, *offsets = call("TFText>WhitespaceTokenizeWithOffsetsV2", items, scalar(spaces))
    assert rows(splits, tokens, *offsets) == [
        [["é", "b"], [], [r"a\xe3\x80", "b"]],
        [[1, 4], [], [0, 4]],
        [[3, 5], [], [3, 5]],
    ]


@pytest.mark.parametrize(
    ("op", "attrs", "want"),
    [
        ("Whitespace", {}, [["ab", "cдж!"], [], ["東"]]),
        ("UnicodeScript", {}, [["ab", "c", "дж", "!"], [], ["東"]]),
        (
            "UnicodeScript",
            {"keep_whitespace": True},
            [["ab", " ", "c", "дж", "!"], [], ["東", " "]],
        ),
    ],
)
def test_splitting_code_points(op, attrs, want):
    items = ["ab cдж!", "", "東 "]
    source = ints(list(map(ord, "".join(items)))), np.int64([0, 7, 7, 9])
    points, inner, starts, ends, outer = call(f"{op}TokenizeWithOffsets", *source, **attrs)
    assert rows(outer, texts(*("".join(map(chr, token)) for token in rows(inner, points)))) == want
    spans = zip(items, *rows(outer, starts, ends), strict=True)
    assert [[item[a:b] for a, b in zip(*pair, strict=True)] for item, *pair in spans] == want


def vocabulary(kind="HashTable"):
    table = call(f"Anonymous{kind}", key_dtype=STRING, value_dtype=INT64)
    call("LookupTableImportV2", table, texts(*WORDPIECES), np.arange(len(WORDPIECES)))
    return table


def wordpiece(words, table, **attrs):
    defaults = {"max_bytes_per_word": 100, "use_unknown_token": True, "unknown_token": b"[UNK]"}
    attrs |= {"suffix_indicator": b"##", "output_row_partition_type": "row_splits"}
    pieces, splits, *offsets = call(
        "WordpieceTokenizeWithOffsets", words, table, **defaults | attrs
    )
    return rows(splits, pieces, *offsets)


def test_wordpiece():
    split = partial(wordpiece, texts("unaffable", "unx", "éé", ""), vocabulary())
    assert split() == [
        [["un", "##aff", "##able"], ["[UNK]"], ["é", "##é"], []],
        [[0, 2, 5], [0], [0, 2], []],
        [[2, 5, 9], [3], [2, 4], []],
    ]
    assert split(split_unknown_characters=True)[0][1] == ["un", "##[UNK]"]
    assert split(use_unknown_token=False)[0][1] == ["unx"]
    assert [column[0] for column in split(max_bytes_per_word=4)] == [["[UNK]"], [0], [5]]


def test_wordpiece_sees_a_change_to_its_table():
    table = vocabulary("MutableHashTable")
    assert wordpiece(texts("unx"), table)[0] == [["[UNK]"]]
    call("LookupTableInsertV2", table, texts("##x"), np.int64([10]))
    assert wordpiece(texts("unx"), table)[0] == [["un", "##x"]]


def test_the_memo_of_words_is_bounded(monkeypatch):
    monkeypatch.setattr(memo, "MAX_WORDS", 3)
    sizes = memo.Memo(len)
    assert [sizes[b"a" * size] for size in range(50)] == list(range(50))
    assert len(sizes) <= 3
    assert max(map(len, sizes)) == memo.MAX_WORD_BYTES


def fast_wordpiece(items, model):
    pieces, ids, splits, *offsets = call("FastWordpieceTokenizeWithOffsets", items, model)
    return rows(splits, pieces, *offsets, ids)


def test_fast_wordpiece():
    assert fast_wordpiece(texts("unaffable, unx", "", "a東éé"), MODELS["wordpiece"]) == [
        [["un", "##aff", "##able", ",", "[UNK]"], [], ["a", "東", "é", "##é"]],
        [[0, 2, 5, 9, 11], [], [0, 1, 4, 6]],
        [[2, 5, 9, 10, 14], [], [1, 4, 6, 8]],
        [[1, 2, 3, 6, 0], [], [5, 7, 8, 9]],
    ]
    assert fast_wordpiece(texts("unaffable", "a a", ""), MODELS["words"])[3] == [[1, 2, 3], [0], []]


def test_a_batch_gives_what_its_strings_give_alone():
    items = texts(*["unaffable, 東é a" * size for size in range(20)])
    alone = [fast_wordpiece(texts(item), MODELS["wordpiece"]) for item in items]
    assert fast_wordpiece(items, MODELS["wordpiece"]) == [
        [columns[index][0] for columns in alone] for index in range(4)
    ]


def test_fast_wordpiece_detokenizes_if_its_model_can():
    spell = partial(call, "TFText>FastWordpieceDetokenize")
    ids, splits = ints([1, 2, 3, 6, 2, 5]), np.int64([0, 4, 4, 6])
    assert decoded(spell(ids, splits, MODELS["wordpiece"])) == ["unaffable ,", "", "##aff a"]
    with refused("id 10 is not in", Code.OUT_OF_RANGE):
        spell(ids + 4, splits, MODELS["wordpiece"])
    with refused("support_detokenization", Code.FAILED_PRECONDITION):
        spell(ids, splits, MODELS["words"])


def test_a_model_that_is_written_to_is_read_again():
    model = MODELS["words"].copy()
    assert fast_wordpiece(texts("un"), model)[0] == [["un"]]
    model[:] = 0
    with refused("fast WordPiece model is damaged"):
        fast_wordpiece(texts("un"), model)


def test_a_huge_suffix_indicator_is_refused_before_it_is_copied():
    model = MODELS["words"].tobytes().replace(b"\2\0\0\0##", b"\xff\0\0\0##") + bytes(255)
    with refused("suffix indicator has 255 bytes"):
        fast_wordpiece(texts("un"), np.frombuffer(model, UINT8))


def test_the_fast_normalizer():
    items = texts("É\tß\x01A", "", "한")
    normal, offsets, splits = call(
        "FastBertNormalize", items, MODELS["normalizer"], get_offsets=True
    )
    assert decoded(normal) == ["e ss a", "", "\u1112\u1161\u11ab"]
    assert rows(splits, offsets) == [[0, 2, 3, 3, 5, 6, 7], [0], [0] * 9 + [3]]


SENTENCES = texts("A  ﬁne cat", "", "zz é")
IDS = [[3, 11, 3, 8, 7, 4, 9], [], [3, 0, 16]]


def sentencepiece(op, model, items, flag=NO, nbest=0, **attrs):
    """`flag` is whether to add both marks and to reverse."""
    options = np.int32(nbest), np.float32(0.1), flag, flag, flag
    tokens, splits, *offsets = call(op, model, items, *options, **attrs)
    return rows(splits, tokens, *offsets)


tokenize = partial(sentencepiece, "SentencepieceTokenizeOp")
with_offsets = partial(sentencepiece, "SentencepieceTokenizeWithOffsetsOp")
fast_tokenize = partial(sentencepiece, "TFText>FastSentencepieceTokenize")


def detokenize(model, tokens):
    return decoded(
        call("SentencepieceDetokenizeOp", model, tokens, ints([0, len(tokens)]), NO, NO, NO)
    )


@pytest.fixture(scope="module")
def pieces():
    return pickle.loads(pickle.dumps(SentencePiece(MODELS["sentencepiece"].tobytes())))


def test_sentencepiece(pieces):
    assert tokenize(pieces, SENTENCES) == IDS
    assert with_offsets(pieces, SENTENCES) == [
        IDS,
        [[0, 0, 1, 3, 3, 7, 8], [], [0, 0, 2]],
        [[0, 1, 3, 3, 7, 8, 12], [], [0, 2, 5]],
    ]
    assert tokenize(pieces, SENTENCES[1:], YES, out_type=STRING) == [
        ["</s>", "<s>"],
        ["</s>", "▁é", "zz", "▁", "<s>"],
    ]
    assert detokenize(pieces, ints(IDS[0])) == ["a fine cat"]
    assert detokenize(pieces, texts("▁cat", "e")) == ["cate"]
    with refused("id 17 is not in", Code.OUT_OF_RANGE):
        detokenize(pieces, ints([17]))


def test_sentencepiece_s_vocabulary(pieces):
    assert call("SentencepieceVocabSizeOp", pieces) == 17
    assert decoded(call("SentencepieceIdToStringOp", pieces, ints([9, 0]))) == ["▁cat", "<unk>"]
    assert call("SentencepieceStringToIdOp", pieces, texts("▁cat", "dog")).tolist() == [9, 0]


def test_sampled_and_next_best_splits_spell_the_same_text(pieces):
    sampled = tokenize(pieces, texts(*["cat hat"] * 200), nbest=-1)
    best = tokenize(pieces, texts("cat hat"), nbest=3, return_nbest=True)
    assert best[0] == [9, 10]
    assert len({*map(tuple, best)}) == 3
    assert len({*map(tuple, sampled)}) > 1
    assert {detokenize(pieces, ints(ids))[0] for ids in sampled + best} == {"cat hat"}


def test_a_tie_is_broken_as_in_tensorflow():
    dots = SentencePiece(MODELS["dots"].tobytes())
    items = texts(*("z" * size + "..." for size in range(8)))
    lasts = ["."] * 4 + [".."] * 4
    assert [row[-1] for row in tokenize(dots, items, out_type=STRING)] == lasts
    ids, _, ends = with_offsets(dots, items)
    assert ids == tokenize(dots, items)
    assert [row[-1] - row[-2] for row in ends] == list(map(len, lasts))


def test_detokenizing_drops_every_leading_space():
    model = model_proto(MODELS["sentencepiece"].tobytes())
    model.normalizer_spec.remove_extra_whitespaces = False
    assert detokenize(SentencePiece(model.SerializeToString()), ints([3, 3, 9, 3])) == ["cat "]


def test_fast_sentencepiece():
    assert fast_tokenize(MODELS["encoder"], SENTENCES) == IDS
    assert fast_tokenize(MODELS["encoder"], SENTENCES[1:], YES) == [[2, 1], [2, 16, 0, 3, 1]]
    assert fast_tokenize(MODELS["encoder"], texts(b"a\xffcat \xc3")) == [
        [3, 11, 0, 13, 11, 6, 3, 0]
    ]
    spelled = call(
        "TFText>FastSentencepieceDetokenize", MODELS["decoder"], ints(IDS[0]), ints([0, 7, 7])
    )
    assert decoded(spelled) == ["a fine cat", ""]


def use_sentencepiece(model):
    pieces = SentencePiece(model.tobytes())
    items = texts(*SENTENCES, "ini")  # This may be a tie.
    with_offsets(pieces, items, YES, out_type=STRING)
    call("SentencepieceIdToStringOp", pieces, ints([0]))
    return detokenize(pieces, ints(tokenize(pieces, items)[0]))


USES = {
    "sentencepiece": use_sentencepiece,
    "encoder": lambda model: fast_tokenize(model, texts(*SENTENCES, "ini"), YES),
    "decoder": lambda model: call(
        "TFText>FastSentencepieceDetokenize", model, ints([1]), ints([0, 1])
    ),
    "words": lambda model: fast_wordpiece(texts("unaffable", "éé", "##"), model),
    "wordpiece": lambda model: fast_wordpiece(SENTENCES, model),
    "normalizer": lambda model: call("FastBertNormalize", SENTENCES, model, get_offsets=True),
}


@pytest.mark.parametrize("name", USES)
def test_half_a_model_is_an_error(name):
    for model in MODELS[name][:0], MODELS[name][: len(MODELS[name]) // 2 + 1]:
        with refused("model is damaged"):
            USES[name](model)


@pytest.mark.parametrize("name", ["sentencepiece", "encoder", "decoder", "words"])
@seeded
@given(draws=st.data())
def test_a_damaged_model_is_used_or_refused(name, draws):
    try:
        assert len(USES[name](np.frombuffer(draws.draw(damaged(MODELS[name].tobytes())), UINT8)))
    except Error as error:
        assert error.code in (Code.INVALID_ARGUMENT, Code.OUT_OF_RANGE, Code.INTERNAL)


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with refused(r"pip install .*\[text\]", Code.FAILED_PRECONDITION):
        SentencePiece(b"")


@seeded
@given(st.lists(st.integers(0, 6), min_size=1, max_size=4), st.integers(0, 20))
def test_trimming_takes_from_the_segments_in_turn(sizes, budget):
    turns = [index for turn in range(6) for index, size in enumerate(sizes) if turn < size][:budget]
    inputs = np.int32(budget), *map(np.arange, sizes), *(np.int64([0, size]) for size in sizes)
    trimmed = call("TFText>RoundRobinTrim", *inputs, N=len(sizes))
    masks = call("TFText>RoundRobinGenerateMasks", *inputs, N=len(sizes))
    for index, size in enumerate(sizes):
        kept = turns.count(index)
        assert trimmed[index].tolist() == list(range(kept))
        assert trimmed[len(sizes) + index].tolist() == [0, kept]
        assert masks[index].tolist() == [True] * kept + [False] * (size - kept)


def test_ngrams():
    join = partial(call, "TFText>NgramsStringJoin", width=2, axis=-1, string_separator=b"|")
    ngrams, splits = join(texts(*"abcd"), np.int64([0, 3, 4]), RAGGED_RANK=1)
    assert rows(splits, ngrams) == [["a|b", "b|c"], []]
    assert join(texts(*"abcd").reshape(2, 2), RAGGED_RANK=0)[0].tolist() == [[b"a|b"], [b"c|d"]]
