"""Running a cell again, and leaving the session and the disk as they were. `run.py` is the way in."""
