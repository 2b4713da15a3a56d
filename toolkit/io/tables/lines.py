"""A text's lines. Only the unusual ones pass through Python, which would be most of the cost."""

import re
from collections.abc import Iterator
from typing import TextIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

Numbers: TypeAlias = NDArray[np.intp]

# Stands for a line that holds no data, such as a comment.
SKIPPED = "#"
_IN_CACHE = 2**17
_COMMENT = re.compile(r"\s*(#(?!N/A|NV|[A-Z/0]+[!?])|```)")


class Lines:
    """They count from 0, and keep their numbers when one is replaced."""

    def __init__(self, stream: TextIO) -> None:
        # In pieces, as each whole copy of a large text would have to be paged in.
        self._data = bytearray()
        while piece := stream.read(_IN_CACHE):
            self._data += piece.encode()
        self._bytes = np.frombuffer(self._data, np.uint8)
        self._ends = np.append(self._places("\n"), len(self._data))
        self._starts = np.append(0, self._ends[:-1] + 1)
        self.replaced: dict[int, str] = {}
        self._skip_comments()
        self._join_quoted()

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, number: int) -> str:
        return self.replaced[number] if number in self.replaced else self.as_written(number)

    def __setitem__(self, number: int, line: str) -> None:
        self.replaced[number] = line

    def as_written(self, number: int) -> str:
        return self._data[self._starts[number] : self._ends[number]].decode()

    def filled(self) -> Iterator[tuple[int, str]]:
        numbered = ((number, self[number]) for number in range(len(self)))
        return ((n, line) for n, line in numbered if line.strip() not in ("", SKIPPED))

    def has(self, character: str) -> bool:
        return character.encode() in self._data

    def counts(self, character: str) -> Numbers:
        """How often each line has an ASCII `character`."""
        if not self.has(character):
            return np.zeros(len(self), np.intp)
        counts = np.diff(np.searchsorted(self._places(character), self._ends), prepend=0)
        counts[list(self.replaced)] = [line.count(character) for line in self.replaced.values()]
        return counts

    def repeats(self, number: int) -> list[int]:
        """The later lines that are the same as this one."""
        line, start = self[number], self._starts[number]
        later = np.flatnonzero(self._ends - self._starts == self._ends[number] - start)
        later = later[(later > number) & (self._bytes[self._starts[later]] == self._bytes[start])]
        return [other for other in later.tolist() if self[other] == line]

    def with_more_than(self, filler: str, first: int) -> Numbers:
        """The lines from `first` on that hold something other than the characters `filler`."""
        filler += SKIPPED
        starts, ends = self._starts[first:], self._ends[first:]
        is_filler = np.isin(np.arange(256), [*f"{filler}\n".encode()])
        doubtful = np.flatnonzero(is_filler[self._bytes.take(ends - 1, mode="clip")])
        doubtful = doubtful[is_filler[self._bytes.take(starts[doubtful], mode="clip")]]
        found = ends > starts
        for number in {*(first + doubtful).tolist(), *(n for n in self.replaced if n >= first)}:
            found[number - first] = bool(self[number].strip(filler))
        return first + np.flatnonzero(found)

    def joined(self, numbers: Numbers) -> bytes:
        """The lines `numbers`, which ascend, in UTF-8."""
        apart = np.isin(numbers, np.fromiter(self.replaced, np.intp))
        breaks = np.flatnonzero((np.diff(numbers) > 1) | apart[1:] | apart[:-1])
        firsts, lasts = numbers[np.append(0, breaks + 1)], numbers[np.append(breaks, -1)]
        return b"\n".join(
            self[first].encode()
            if first in self.replaced
            else self._data[self._starts[first] : self._ends[last]]
            for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True)
        )

    def _places(self, character: str) -> Numbers:
        return np.concatenate(
            [
                start + np.flatnonzero(self._bytes[start : start + _IN_CACHE] == ord(character))
                for start in range(0, len(self._bytes) + 1, _IN_CACHE)
            ]
        )

    def _skip_comments(self) -> None:
        """The two just above the table stay, since they may be its header."""
        if not (self.has("#") or self.has("`")):
            return
        marked = np.flatnonzero(self.counts("#") + self.counts("`")).tolist()
        comments = {number for number in marked if _COMMENT.match(self[number])}
        top = next((n for n in range(len(self)) if n not in comments and self[n].strip()), 0)
        for n in comments:
            self[n] = self[n].strip().lstrip("#` ") if top - 2 <= n < top else SKIPPED

    def _join_quoted(self) -> None:
        """A quoted cell may run over several lines."""
        unpaired = iter(np.flatnonzero(self.counts('"') & 1).tolist() if self.has('"') else ())
        for start in unpaired:
            if re.search(r'(^|[,;\t])"[^"]*$', self[start]) and (end := next(unpaired, 0)):
                self[start] = " ".join(self[number] for number in range(start, end + 1))
                self.replaced |= dict.fromkeys(range(start + 1, end + 1), SKIPPED)
