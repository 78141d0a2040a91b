"""What happened to each parameter, optimizer and model, and what the run has shown so far."""
