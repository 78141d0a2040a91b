"""Generates rules/models/ from the installed libraries. See docs/models.md."""
