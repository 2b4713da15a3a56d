"""Batching, random streams, the loop and its progress."""
