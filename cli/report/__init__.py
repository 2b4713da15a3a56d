"""What `mizzle report` does: a saved result as one page."""

from mizzle.lazy import attach

__getattr__, __dir__, __all__ = attach(__name__, __file__)
