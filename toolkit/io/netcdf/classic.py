"""The length that a classic netCDF file should have.

The netCDF library reads zeros from the missing end of such a file, without a word. The header is
laid out in the netCDF User Guide's "File Format Specifications".
"""

import math
from typing import BinaryIO

_TYPE_BYTES = (0, 1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8)


class _Header:
    def __init__(self, file: BinaryIO, version: int) -> None:
        self.file = file
        self.width = 8 if version == 5 else 4

    def number(self, width: int = 0) -> int:
        raw = self.file.read(width or self.width)
        if len(raw) < (width or self.width):
            raise EOFError
        return int.from_bytes(raw)

    def skip_array(self, item_bytes: int = 1) -> None:
        self.file.seek(_padded(self.number() * item_bytes), 1)

    def named_entries(self) -> range:
        self.number(4)
        return range(self.number())

    def skip_attributes(self) -> None:
        for _ in self.named_entries():
            self.skip_array()
            self.skip_array(_TYPE_BYTES[self.number(4)])


def expected_length(file: BinaryIO) -> int:
    """Where the data end. EOFError or IndexError means that the header itself is broken."""
    file.seek(3)
    version = file.read(1)[0]
    header = _Header(file, version)
    records = header.number()
    if records == 256**header.width - 1:  # Written as a stream, with no count.
        return 0
    lengths = []
    for _ in header.named_entries():
        header.skip_array()
        lengths.append(header.number())
    header.skip_attributes()
    fixed, recorded = [], []
    for _ in header.named_entries():
        header.skip_array()
        shape = [lengths[header.number()] for _ in range(header.number())]
        header.skip_attributes()
        size = _TYPE_BYTES[header.number(4)] * math.prod(filter(None, shape))
        header.number()
        end = header.number(4 if version == 1 else 8) + size
        if shape[:1] == [0]:
            recorded.append((end, size))
        else:
            fixed.append(end)
    stride = recorded[0][1] if len(recorded) == 1 else sum(_padded(size) for _, size in recorded)
    return max(
        [*fixed, *(end + (records - 1) * stride for end, _ in recorded if records)], default=0
    )


def _padded(size: int) -> int:
    return -(-size // 4) * 4
