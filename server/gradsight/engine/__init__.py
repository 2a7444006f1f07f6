"""Which code is interpreted, when, and what is kept of it."""
