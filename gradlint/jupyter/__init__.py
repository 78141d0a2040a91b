"""Notebooks: the `%gradcheck` magic, and running a notebook file."""
