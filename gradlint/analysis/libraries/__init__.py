"""What libraries do. Each effect of the facts is defined in the file for its subject."""
