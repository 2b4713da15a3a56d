"""Run files that ship with mizzle."""
