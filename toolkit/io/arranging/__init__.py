"""From the variables of one or many files to one layout."""
