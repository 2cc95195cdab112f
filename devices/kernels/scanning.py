"""Find all of a simple pattern's matches in a batch at once, without a call of RE2 for each.

RE2 alone says which characters each class holds. It is asked once about each character.
"""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from devices.dtypes import INT32
from devices.kernels.characters import SURROGATES, Characters, CharacterTable
from devices.kernels.regexes import compiled
from devices.kernels.texts import lengths

# What matches one character: a class in brackets, a named class, an escape or a plain character.
_ONE = (
    r"\[(?!\^?\])(?:\\.|\[:\^?[a-z]++:\]|\[(?!:)|[^]\\[])++\]|\\[pPx]\{\^?\w++\}|\\[pP][A-Z]"
    r"|\\[dswDSWfnrtv]|\\[^0-9A-Za-z]|[^][\\^$.|?*+(){}]"
)
_ALTERNATIVES = rf"(?:(?P<run>{_ONE})\+|{_ONE})(?:\|(?:{_ONE}))*+"
_CLASSES = re.compile(rf"(?P<group>\()?{_ALTERNATIVES}(?(group)\))")
_SEQUENCE = re.compile(rf"(?:{_ONE}|\((?:{_ONE})\)){{1,8}}")
# With one repeat at most, and few optional characters, Python's `re` has little to backtrack over.
_UNREPEATED = rf"(?:{_ONE})(?!\+)\??"
_BRANCH = rf"(?:{_UNREPEATED}){{0,4}}+(?:(?:{_ONE})\+(?:{_UNREPEATED}){{0,2}}+)?"
_BRANCHES = re.compile(rf"{_BRANCH}(?:\|{_BRANCH}){{0,31}}+")
_ATOM = re.compile(_ONE)
_ATOM_OR_OPERATOR = re.compile(rf"({_ONE})|.")

MIN_SCANNED_BYTES = 1000  # On less, RE2 is done before NumPy has begun.
_LONG_RUN = 64
_NOTHING = r"[^\s\S]"

# The kinds of character, to a pattern that is only classes.
OTHER, SINGLE, RUN = 1, 2, 3


@lru_cache(64)
def classes_of(pattern: bytes) -> CharacterTable | None:
    """The kind of each character, if the pattern matches only one character or a run of a class.

    Most patterns of text models do, such as `\\s+|\\p{P}`. NumPy can find their matches.
    """
    regex = compiled(pattern)
    if not (form := _CLASSES.fullmatch(pattern.decode(errors="replace"))):
        return None
    run = form["run"] and compiled(form["run"].encode())

    def kind_of(point: int) -> int:
        if not regex.fullmatch(character := chr(point).encode()):
            return OTHER
        return RUN if run and run.fullmatch(character) else SINGLE

    return CharacterTable(kind_of)


@lru_cache(64)
def sequence_of(pattern: bytes) -> list[tuple[CharacterTable | None, bool]]:
    """If it matches a few characters in a row: the classes of each, and whether it is a group."""
    compiled(pattern)
    if not _SEQUENCE.fullmatch(form := pattern.decode(errors="replace")) or "\ufffd" in form:
        return []
    atoms = re.findall(rf"(\(?)({_ONE})\)?", form)
    return [(classes_of(atom.encode()), bool(group)) for group, atom in atoms]


class Scanner:
    """Matches a pattern of classes, repeats and alternatives, such as a byte-pair tokenizer's.

    Each character is replaced by the first one seen that is in just the same classes. Python's `re`
    then needs classes of only a few characters, and finds the matches that RE2 would.
    """

    def __init__(self, form: str) -> None:
        self._form = form
        self._atoms = {atom: compiled(atom.encode()) for atom in _ATOM.findall(form)}
        self._stand_ins: dict[frozenset[str], int] = {}  # By the atoms that match them.
        self._table = CharacterTable(lambda point: self._stand_in(point) + 1, INT32)

    def matches(self, characters: Characters) -> tuple[Any, Any] | None:
        """The matches' starts and ends, in bytes, or None if finding them might take long."""
        inner = characters.splits[1:-1]
        # No class has a surrogate, so one between two strings ends every match.
        points = np.insert(self._table[characters.points] - 1, inner, SURROGATES)
        string = points.tobytes().decode("utf-32-le", "surrogatepass")
        regex, long_run = self._translated()
        if long_run.search(string):
            return None
        edges = lengths(regex.split(string)).cumsum()
        offsets = np.insert(characters.offsets, inner, characters.offsets[inner])
        return offsets[edges[:-1:2]], offsets[edges[1::2]]

    def _stand_in(self, point: int) -> int:
        character = chr(point).encode()
        atoms = (atom for atom, regex in self._atoms.items() if regex.fullmatch(character))
        return self._stand_ins.setdefault(frozenset(atoms), point)

    def _translated(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """The pattern for Python, and one for the runs through which that would backtrack far."""
        known = self._stand_ins.copy()

        def class_for(atom: str) -> str:
            members = "".join(chr(point) for atoms, point in known.items() if atom in atoms)
            return f"[{re.escape(members)}]" if members else _NOTHING

        parts = [class_for(m[1]) if m[1] else m[0] for m in _ATOM_OR_OPERATOR.finditer(self._form)]
        triples = zip(parts, parts[1:], parts[2:], strict=False)
        runs = [f"{a}{{{_LONG_RUN}}}" for a, b, c in triples if b == "+" and c != "|"]
        return re.compile(f"({''.join(parts)})"), re.compile("|".join(runs) or _NOTHING)


@lru_cache(64)
def scanner_of(pattern: bytes) -> Scanner | None:
    """A scanner, if the pattern is simple enough to have one, and can't match an empty string."""
    if compiled(pattern).fullmatch(b""):
        return None
    form = pattern.decode(errors="replace")
    return Scanner(form) if _BRANCHES.fullmatch(form) and "\ufffd" not in form else None
