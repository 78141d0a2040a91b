"""The `%gradcheck` magic."""
