"""The user's lines: in Python's frames, and as they are written. Nothing here imports torch."""
