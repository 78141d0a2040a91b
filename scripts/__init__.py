"""Programs that generate parts of the repository. They are not in the wheel."""
