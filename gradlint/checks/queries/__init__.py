"""The questions that the checks share.

They say what is frozen, which optimizer holds what, and which step applies which backward pass.
"""
