"""How a package stores a matrix whose checkpoint has settled that already."""

from typing import NamedTuple


class Form(NamedTuple):
    bits: int  # Of a code, or 0 for floats.
    block: int  # How many weights share a scale.
    has_offsets: bool = False
    # The checkpoint has the matrix in a form that the provider lacks, so it is quantised again.
    is_rounded: bool = False

    def plane_widths(self, columns: int) -> list[int]:
        """The columns of the codes, the scales and any offsets that the checkpoint supplies."""
        if not self.bits or self.is_rounded:
            return []
        return [columns * self.bits // 8, *[columns // self.block] * (1 + self.has_offsets)]


FLOATS = Form(0, 0)
Q4_0, Q8_0 = Form(4, 32), Form(8, 32)
ROUNDED = Form(8, 32, is_rounded=True)
