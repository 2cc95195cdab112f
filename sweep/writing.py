"""Seeded text in many scripts, with all that makes a tokenizer stumble."""
# ruff: noqa: RUF001  The look-alike characters are meant.

import numpy as np

from sweep.cache import Array

SENTENCES = (
    "The quick brown fox doesn't jump over 1,000 lazy dogs; it's UNAFFABLE (really)!",
    "Où est l'hôtel? Größe, STRAẞE, İstanbul'da ılık, Ångström, Łódź, mañana…",
    "Tiếng Việt có nhiều dấu: người, được, những.",
    "Съешь же ещё этих мягких французских булок, Їжак.",
    "Ο ΟΔΥΣΣΕΥΣ έφυγε· ᾄδω ΐ ᾼ ς.",
    "مَرْحَبًا بالعالم، ١٢٣ ﷺ ﻻ שָׁלוֹם עולם׃",
    "नमस्ते दुनिया। क़िला ६ বাংলা কো தமிழ் கொ ಕನ್ನಡ ಕೋ සිංහල",
    "สวัสดีชาวโลก น้ำ ສະບາຍດີ ខ្មែរ မြန်မာ བོད་སྐད་ ཱི",
    "東京は晴れ。ｶﾞｷﾞ がぎ カタカナー、你好，世界！𠮷野家 豈 ㍿",
    "안녕하세요 값 한글 ㄱㅏ 각",
    "გამარჯობა Բարեւ և ሰላም ᏣᎳᎩ ꭰ 𐐀𐐨 𞤀𞤢",
    "👩‍👩‍👧 👍🏽 🇯🇵 ❤️ 1️⃣ 🙂🙂 ©™ €5 ½ x² ①② ﬁn Ｆｕｌｌ 𝐛𝐨𝐥𝐝",
    "## ##ing #tag a##b [UNK] [CLS] [MASK] <unk> </s> <|endoftext|> ▁ a_b http://a.b/c?d=0000000",
)
WORDS = [word.encode() for sentence in SENTENCES for word in sentence.split(" ")]

_MARKS = "\u0301\u0323\u0307\u0308\u0327\u0334\u0344\u0345\u093c\u3099\u1161\u11a8\u0f73"
_UNSEEN = "\0\x01\x1f\x7f\xad\u200b\u200d\u202e\ufe0f\ufeff\ufffd\uffff\U000e0001\U0010ffff"
_SPACES = [*"\t\n\r\v\f\x85\xa0\u1680\u2003\u2028\u202f\u3000", "  ", "\r\n", " \n ", ""]
_MALFORMED = [b"\xff", b"\x80", b"\xc3", b"\xe2\x82", b"\xf0\x9f\x99", b"\xc0\xaf", b"\xed\xa0\x80"]


def texts(rng: np.random.Generator, batch: int) -> Array:
    """Some batches are ASCII throughout, and some are valid UTF-8: each may take its own path."""
    kind = rng.choice(["ascii", "valid", "valid", "malformed"])
    drawn = [_text(rng, kind == "malformed") for _ in range(batch)]
    if kind == "ascii":
        drawn = [text.decode("ascii", "ignore").encode() for text in drawn]
    return np.array(drawn, object)


def _text(rng: np.random.Generator, is_malformed: bool) -> bytes:
    parts = []
    for _ in range(rng.choice([0, 1, 3, 20, 60, 150])):
        parts.append(_word(rng, is_malformed))
        parts.append(b" " if rng.random() < 0.7 else _SPACES[rng.integers(len(_SPACES))].encode())
    start, stop = rng.integers(2, size=2)  # So it may start with a space, and end with one.
    return b"".join(parts[start : len(parts) - stop])


def _word(rng: np.random.Generator, is_malformed: bool) -> bytes:
    word = WORDS[rng.integers(len(WORDS))]
    match rng.integers(24):
        case 0 | 1:
            return word + "".join(_MARKS[i] for i in rng.integers(len(_MARKS), size=3)).encode()
        case 2:
            return word + _UNSEEN[rng.integers(len(_UNSEEN))].encode() + word
        case 3:
            return word * rng.integers(2, 30)
        case 4:
            return word.decode().upper().encode()
        case 5 | 6:  # Any characters at all, from one neighbourhood.
            points = rng.integers(rng.choice([0x3400, 0x20000])) + rng.integers(32, size=4)
            return "".join(map(chr, points)).encode(errors="ignore")
        case 7 | 8 if is_malformed:
            cut = rng.integers(len(word) + 1)
            return word[:cut] + _MALFORMED[rng.integers(len(_MALFORMED))] + word[cut:]
    return word
