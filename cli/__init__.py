"""The mizzle command."""
