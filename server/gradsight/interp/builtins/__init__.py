"""Python's built-in functions and containers."""
