"""The questions that the checks share."""
