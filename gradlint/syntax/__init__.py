"""Lowering libcst's tree to a small one, with positions on demand."""
