"""The watchers that keep the records. They report no fault."""
