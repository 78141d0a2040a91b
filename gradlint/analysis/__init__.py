"""The abstract interpreter: small tree + library facts -> a history of what one unit did.

A unit is a file's top level, or one function. Each part imports only those before it:

    domain      values, state, paths, summaries, and the marks of a history
    python      Python's semantics; it reads no facts, and asks `Libraries` in machine.py about libraries
    libraries   the answers: what each effect in rules/libraries/ does, and what an unknown call does
    driver      the project's index and summaries, and the units of a file

Each tensor operation and layer call makes a node of a graph. Unlike autograd's, this graph goes on past a
cut, so that a check can ask what lies behind one.
"""
