"""From what a file stores to values, dates and gaps."""
