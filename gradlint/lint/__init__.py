"""A run of the linter: which files, and in which process."""
