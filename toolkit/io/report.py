"""What the reader masked, and what it assumed."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field

DECLARED = "marked as missing"
MOST_LOGGED = 8

logger = logging.getLogger(__name__)


@dataclass
class Report:
    """`masked` counts values by variable and reason, and `dropped` whole reports by reason."""

    masked: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    dropped: Counter[str] = field(default_factory=Counter)
    notes: dict[str, None] = field(default_factory=dict)
    # Every name that the files hold, whether or not it was read.
    names: dict[str, None] = field(default_factory=dict)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def reasons(self, name: str) -> str:
        return ", ".join(f"{n:,} {why}" for why, n in (+self.masked[name]).most_common())

    def remarks(self) -> list[str]:
        dropped = [f"Left out {_count(n, 'report')} {why}." for why, n in (+self.dropped).items()]
        return [*dropped, *self.notes]

    def log(self, variables: list[str]) -> None:
        """Tell of all but the gaps that a file declares, which surprise no one."""
        surprises = [name for name in variables if set(+self.masked[name]) - {DECLARED}]
        for name in surprises[:MOST_LOGGED]:
            total = self.masked[name].total()
            logger.warning(f"Left out {_count(total, 'value')} of {name!r}: {self.reasons(name)}.")
        if rest := surprises[MOST_LOGGED:]:
            logger.warning(f"Likewise in {len(rest)} more variables. See `mizzle inspect`.")
        for remark in self.remarks():
            logger.warning(remark)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
