"""Findings, and the picture of a traced run, as terminal text, JSON and HTML."""
