"""The abstract interpreter: small tree + library facts -> events.

`entries` decides what to run. `statements`, `expressions` and `calls` are Python itself, and recurse into
one another. `library` applies the facts; `tensors`, `models`, `sharding`, `adapters` and `frameworks` hold
what their effects mean.
"""
