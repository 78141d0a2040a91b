"""Fixes: `propose` works them out for findings, and `rewrite` applies them to files."""
