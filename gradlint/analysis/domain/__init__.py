"""What the interpreter computes with: values, state, paths, summaries and histories."""
