"""The writing system of each code point. RE2 has the tables; the numbers are ICU's."""

from functools import cache, lru_cache
from typing import Any

import numpy as np

from devices.dtypes import INT32
from devices.kernels import Tensor, kernel
from devices.kernels.regexes import compiled
from devices.kernels.texts import listed

_INVALID = -1
_UNKNOWN = 103
# In the order of ICU's UScriptCode. A dash stands for a code that no character has.
_SCRIPTS = """
    Common Inherited Arabic Armenian Bengali Bopomofo Cherokee Coptic Cyrillic Deseret
    Devanagari Ethiopic Georgian Gothic Greek Gujarati Gurmukhi Han Hangul Hebrew Hiragana
    Kannada Katakana Khmer Lao Latin Malayalam Mongolian Myanmar Ogham Old_Italic Oriya Runic
    Sinhala Syriac Tamil Telugu Thaana Thai Tibetan Canadian_Aboriginal Yi Tagalog Hanunoo Buhid
    Tagbanwa Braille Cypriot Limbu Linear_B Osmanya Shavian Tai_Le Ugaritic - Buginese
    Glagolitic Kharoshthi Syloti_Nagri New_Tai_Lue Tifinagh Old_Persian Balinese Batak - Brahmi
    Cham - - - - Egyptian_Hieroglyphs - - - Pahawh_Hmong Old_Hungarian - Javanese Kayah_Li - -
    Lepcha Linear_A Mandaic - Meroitic_Hieroglyphs Nko Old_Turkic Old_Permic Phags_Pa Phoenician
    Miao - - - - - - Vai - Cuneiform - - Carian - Tai_Tham Lycian Lydian Ol_Chiki Rejang
    Saurashtra SignWriting Sundanese - Meetei_Mayek Imperial_Aramaic Avestan Chakma - Kaithi
    Manichaean Inscriptional_Pahlavi Psalter_Pahlavi - Inscriptional_Parthian Samaritan Tai_Viet
    - - Bamum Lisu - Old_South_Arabian Bassa_Vah Duployan Elbasan Grantha - - Mende_Kikakui
    Meroitic_Cursive Old_North_Arabian Nabataean Palmyrene Khudawadi Warang_Citi - - Mro Nushu
    Sharada Sora_Sompeng Takri Tangut - Anatolian_Hieroglyphs Khojki Tirhuta Caucasian_Albanian
    Mahajani Ahom Hatran Modi Multani Pau_Cin_Hau Siddham Adlam Bhaiksuki Marchen Newa Osage - -
    - Masaram_Gondi Soyombo Zanabazar_Square Dogra Gunjala_Gondi Makasar Medefaidrin
    Hanifi_Rohingya Sogdian Old_Sogdian Elymaic Nyiakeng_Puachue_Hmong Nandinagari Wancho
    Chorasmian Dives_Akuru Khitan_Small_Script Yezidi Cypro_Minoan Old_Uyghur Tangsa Toto
    Vithkuqi Kawi Nag_Mundari
""".split()
_CODES = [code for code, name in enumerate(_SCRIPTS) if name != "-"]


@kernel("UnicodeScript", shaped_by="")
def unicode_script(input: Tensor[np.int32], /) -> Tensor[np.int32]:
    return np.fromiter(map(_script, listed(input)), INT32, input.size).reshape(input.shape)


@lru_cache(1 << 16)
def _script(point: int) -> int:
    if not 0 <= point <= 0x10FFFF:
        return _INVALID
    # The surrogates have no script, nor any UTF-8.
    match = _any_script().fullmatch(chr(point).encode(errors="ignore"))
    return _CODES[int(match.lastindex) - 1] if match else _UNKNOWN


@cache
def _any_script() -> Any:
    return compiled("|".join(rf"(\p{{{_SCRIPTS[code]}}})" for code in _CODES).encode())
