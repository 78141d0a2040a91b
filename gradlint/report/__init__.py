"""Findings, and the picture of a traced run, as terminal text, JSON, HTML and formats for CI."""
