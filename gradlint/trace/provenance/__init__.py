"""The cuts that a tensor comes from, and a loss's terms."""
