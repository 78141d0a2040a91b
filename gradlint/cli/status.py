"""Exit statuses that the command's start needs before anything else is imported."""

INTERRUPTED = 130
