"""The abstract interpreter: small tree + library facts -> a history of what one unit did.

Each part imports only those before it: `domain`, `python`, `libraries`, `driver`.
"""
