"""gradlint inside other tools: pytest, transformers' Trainer and Lightning."""
