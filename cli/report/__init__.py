"""`mizzle report`: a saved result as one page."""
