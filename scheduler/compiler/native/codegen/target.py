"""The CPU that code is written for."""

from enum import Enum, auto

from attrs import frozen

from devices.dtypes import DType


class Dots(Enum):
    """How a CPU multiplies bytes and adds the products up."""

    PLAIN = auto()  # As any integers.
    PAIRS = auto()  # With AVX2 or AVX-512, into 16-bit sums first.
    VNNI = auto()

    @property
    def words(self) -> int:
        """How many groups of four bytes it takes at each step."""
        return 2 if self is Dots.PAIRS else 1


@frozen
class Target:
    """What plans are tuned for. With plain dots, any target gives right answers on any CPU."""

    lanes: int  # Floats in a vector register.
    registers: int
    threads: int
    dots: Dots = Dots.PLAIN
    converts_float16: bool = True  # If not, LLVM calls a library that the process may lack.

    @staticmethod
    def of(features: str, threads: int, *, is_x86: bool) -> "Target":
        present = set(features.split(","))
        is_wide = "+avx512f" in present
        vnni, pairs = ("+avx512vnni", "+avx512bw") if is_wide else ("+avxvnni", "+avx2")
        dots = Dots.VNNI if vnni in present else Dots.PAIRS if pairs in present else Dots.PLAIN
        lanes = 16 if is_wide else 8 if "+avx" in present else 4
        registers = 16 if is_x86 and not is_wide else 32
        return Target(lanes, registers, threads, dots, "+f16c" in present or not is_x86)

    def lanes_of(self, dtype: DType) -> int:
        return self.lanes * 4 // max(dtype.itemsize, 4)
