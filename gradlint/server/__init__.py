"""`gradlint server`: the language server. One process speaks the protocol, and another lints."""
