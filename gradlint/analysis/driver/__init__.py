"""What is run: the project's index, the summaries, and the units of each file."""
