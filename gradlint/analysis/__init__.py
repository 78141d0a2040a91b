"""The abstract interpreter: small tree + library facts -> a history of what a program did.

`entries` decides what to run. `statements`, `expressions` and `calls` are Python itself, and recurse into
one another. `library` applies the facts. Each of their `effects` is defined in the file for its subject, such
as `optimizers` or `sharding`, and leaves `marks` in the `history`.
"""
