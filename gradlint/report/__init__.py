"""Findings as terminal text, JSON and HTML."""
