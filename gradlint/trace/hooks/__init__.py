"""Getting into torch and out again. Only `internals` uses torch's private API."""
