"""Where torch calls the tracer: in a forward pass, a backward pass and a step. Each tells the watchers."""
