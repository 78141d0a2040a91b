"""Python's semantics. What a library does is asked through `Libraries`, in machine.py."""
