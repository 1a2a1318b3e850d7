"""What a matcher of your own gets where it tests a whole batch at once."""

from dataclasses import dataclass
from typing import Any

from lightning_dfdl.frames import Field, frame_of


@dataclass(frozen=True)
class Columns:
    """The argument of ``Matcher.of_batch``. ``table`` is a (rows, fields) array, or a data frame."""

    table: Any

    def __len__(self) -> int:
        return len(self.table)

    def column(self, field: Field) -> Any:
        """Return a field's value in each row, as a NumPy array."""
        return frame_of(self.table).cells(field)
