"""Python's expressions, statements, calls and imports."""
