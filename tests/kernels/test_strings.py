"""Ops on whole strings. The expected values are TensorFlow's."""

import numpy as np
import pytest

from devices.errors import Code
from tests.kernels.calling import call
from tests.kernels.state import assert_same, fails, floats, ints, strings


def test_case_follows_the_encoding():
    text = strings([["Straße É".encode()]])
    assert call("StringUpper", text).tolist() == [["STRAßE É".encode()]]
    assert call("StringUpper", text, encoding="utf-8").tolist() == [["STRASSE É".encode()]]
    assert call("StringLower", text, encoding="utf-8").tolist() == [["straße é".encode()]]


def test_a_scalar_stays_an_array_and_keeps_its_nuls():
    assert_same(call("StringStrip", strings(b" \ta\0\n")), strings(b"a\0"))


def test_lengths_and_substrings_count_in_either_unit():
    text = strings(["aé中😀".encode()])
    assert_same(call("StringLength", text), ints([10]))
    assert_same(call("StringLength", text, unit="UTF8_CHAR"), ints([4]))
    assert call("Substr", text, ints([0, -4]), ints([3, -1])).tolist() == [
        "aé".encode(),
        "😀".encode(),
    ]
    assert call("Substr", text, ints(-3), ints(2), unit="UTF8_CHAR").tolist() == ["é中".encode()]
    with fails("position 5 is outside"):
        call("Substr", text, ints(5), ints(1), unit="UTF8_CHAR")


def test_joins():
    grid = strings([[b"a", b"b"], [b"c", b"d"]])
    assert call("StringJoin", grid[0], strings(b"x"), separator=b"-").tolist() == [b"a-x", b"b-x"]
    assert call("ReduceJoin", grid, ints([0, 1])).item() == b"acbd"
    assert call("ReduceJoin", grid, ints(-1), keep_dims=True).tolist() == [[b"ab"], [b"cd"]]
    joined = call("UnsortedSegmentJoin", grid, ints([1, 1]), ints(2), separator=b"+")
    assert joined.tolist() == [[b"", b""], [b"a+c", b"b+d"]]
    with fails("of one shape"):
        call("StringJoin", grid, grid[0])
    with fails("Axis 2", Code.OUT_OF_RANGE):
        call("ReduceJoin", grid, ints(2))


def test_a_join_past_the_limit_is_refused():
    with fails("past the limit", Code.RESOURCE_EXHAUSTED):
        call("ReduceJoin", strings([b"x" * 2**20] * 2**14), ints(0))


def test_base64_is_web_safe():
    assert call("EncodeBase64", strings(b"\xfb\xff")).item() == b"-_8"
    assert call("EncodeBase64", strings(b"\xfb\xff"), pad=True).item() == b"-_8="
    assert call("DecodeBase64", strings([b"-_8", b"-_8="])).tolist() == [b"\xfb\xff"] * 2
    for bad in b"+/8=", b"A", b"AA=":
        with fails("not web-safe"):
            call("DecodeBase64", strings(bad))


@pytest.mark.parametrize(
    ("op", "separator", "attrs", "rows"),
    [
        ("StringSplit", b" ,", {}, [[b"a", b"b"], [], [b"c"]]),
        ("StringSplit", b",", {"skip_empty": False}, [[b"a", b" b"], [], [b" c "]]),
        ("StringSplit", b"", {}, [[b"a", b",", b" ", b"b"], [], [b" ", b"c", b" "]]),
        ("StringSplitV2", b", ", {}, [[b"a", b"b"], [b""], [b" c "]]),
        ("StringSplitV2", b"", {}, [[b"a,", b"b"], [], [b"c"]]),
        ("StringSplitV2", b"", {"maxsplit": 1}, [[b"a,", b"b"], [], [b"c", b""]]),
        ("StringSplitV2", b"", {"maxsplit": 0}, [[b"a, b"], [b""], [b" c "]]),
    ],
)
def test_splits(op, separator, attrs, rows):
    indices, values, shape = call(op, strings([b"a, b", b"", b" c "]), strings(separator), **attrs)
    assert indices.tolist() == [[i, j] for i, row in enumerate(rows) for j in range(len(row))]
    assert values.tolist() == [token for row in rows for token in row]
    assert shape.tolist() == [3, max(map(len, rows))]


def test_many_strings_are_split_as_each_is():
    items = [b"a, b", b"", b",", b",c,,"] * 10
    indices, values, shape = call("StringSplitV2", strings(items), strings(b","))
    rows = [item.split(b",") for item in items]
    assert indices.tolist() == [[i, j] for i, row in enumerate(rows) for j in range(len(row))]
    assert (values.tolist(), shape.tolist()) == ([x for row in rows for x in row], [40, 4])


def ngrams(splits, widths, pad_width=0, preserve=False):
    values, splits = call(
        "StringNGrams",
        strings([b"a", b"b", b"c", b"d"]),
        ints(splits),
        separator=b"",
        ngram_widths=widths,
        left_pad=b"<",
        right_pad=b">",
        pad_width=pad_width,
        preserve_short_sequences=preserve,
    )
    return b" ".join(values), splits.tolist()


def test_ngrams():
    assert ngrams([0, 3, 4], (2, 1)) == (b"ab bc a b c d", [0, 5, 6])
    assert ngrams([0, 3, 4], (2,), pad_width=-1) == (b"<a ab bc c> <d d>", [0, 4, 6])
    assert ngrams([0, 3, 3, 4], (5,), pad_width=1, preserve=True) == (b"<abc> <d>", [0, 1, 1, 2])
    with fails("must not decrease"):
        ngrams([0, 5, 4], (2,))
    with fails("past the limit", Code.RESOURCE_EXHAUSTED):
        ngrams([0, 4], (2**20,), pad_width=-1)


@pytest.mark.parametrize(
    ("pattern", "rewrite", "text", "want"),
    [
        ("a*", "-", "baaé", "-b-é-"),
        ("^a", "", "aaa", "aa"),
        ("(a)|(b)", r"<\2\\\0>", "ab", r"<\a><b\b>"),
        ("a", r"\1", "ab", "ab"),
        ("[[:punct:]]", "", "é, no!", "é no"),
        (r"\s+", " ", "a \t\v b", "a \v b"),
        ("[^a-z]", "_", "a-b", "a_b"),
        ("[^a-z]", "_", "aéb", "a_b"),
    ],
)
def test_replacing_is_as_in_re2(pattern, rewrite, text, want):
    inputs = (strings(part.encode()) for part in (text, pattern, rewrite))
    assert call("RegexReplace", *inputs).item() == want.encode()


def test_patterns_take_linear_time_and_are_checked():
    text = strings([b"a" * 100_000, b"aab"])
    assert call("StaticRegexFullMatch", text, pattern=b"(a+)+b").tolist() == [False, True]
    once = call("StaticRegexReplace", text[1:], pattern=b"a", rewrite=b"", replace_global=False)
    assert once.tolist() == [b"ab"]
    with fails("is invalid"):
        call("RegexFullMatch", text, strings(b"(?=a)"))


def test_hashes():
    words = strings([b"", b"Hello", b"more than eight bytes"])
    fast = call("StringToHashBucketFast", words, num_buckets=10**9)
    assert fast.tolist() == [34397263, 557526151, 127824663]
    old = call("StringToHashBucket", words, num_buckets=10**9)
    assert old.tolist() == [29283899, 21971941, 247707517]
    strong = call("StringToHashBucketStrong", words, num_buckets=10**9, key=(1, -2))
    assert strong.tolist() == [171341606, 930500383, 732592493]
    method = strings(b"farmhash64")
    assert call("Fingerprint", words[None], method).tobytes().hex() == "6762900e9c11d500"
    assert call("Fingerprint", ints([[1, 2]]), method).tobytes().hex() == "4c12fd85a8ccf00a"


@pytest.mark.parametrize(
    ("value", "attrs", "want"),
    [
        (ints(-7), {"width": 4, "fill": b"0"}, b"-007"),
        (np.bool_(True), {}, b"true"),
        (floats(0.1), {}, b"0.100000"),
        (floats(1234.5), {"scientific": True, "precision": 1}, b"1.2e+03"),
        (floats(1e10), {"shortest": True}, b"1e+10"),
        (-floats(np.nan), {"width": 6, "fill": b"0"}, b"  -nan"),
        (np.complex64(1 - 2j), {"precision": 0}, b"(1,-2)"),
    ],
)
def test_as_string_is_printf(value, attrs, want):
    assert_same(call("AsString", value, **attrs), strings(want))


def test_string_format_summarizes():
    inputs = np.arange(9).reshape(3, 3), strings([b'a"\n']), floats(123456.789)
    text = call("StringFormat", *inputs, template=b"%s %s %s", summarize=1)
    assert text.item() == b'[[0 ... 2]\n ...\n [6 ... 8]] ["a\\"\\n"] 123456.789'


def test_sharded_names():
    assert call("ShardedFilename", strings(b"v"), ints(1), ints(2)).item() == b"v-00001-of-00002"
    assert call("ShardedFilespec", strings(b"v"), ints(2)).item() == b"v-?????-of-00002"


def test_a_model_prints_nothing(capfd):
    assert call("Print", ints(3), strings(b"noise"), message=b"noise") == 3
    call("PrintV2", strings(b"noise"), output_stream="stdout")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("pattern", "rewrite"),
    [(r"( )([^\s])", r"६\1\2"), (r"a(\pL)", r"\1\0\\"), ("aa", "b"), ("(é)b", r"\2"), (r"b\.", "")],
)
def test_many_strings_are_replaced_as_each_is_alone(pattern, rewrite):
    rng, parts = np.random.default_rng(0), np.array(["a", "b", " ", "é", ".", "\n", "ab"])
    items = ["".join(rng.choice(parts, rng.integers(9))).encode() for _ in range(400)]
    attrs = {"pattern": pattern.encode(), "rewrite": rewrite.encode()}
    for some in (items, [item.replace(b"aa", b"a.") for item in items], [*items, b"a\xff"]):
        alone = [call("StaticRegexReplace", strings([item]), **attrs).item() for item in some]
        assert call("StaticRegexReplace", strings(some), **attrs).tolist() == alone
