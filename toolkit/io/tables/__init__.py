"""Reading CSV and other delimited text."""

from mizzle.io.tables.reading import read_table

__all__ = ["read_table"]
