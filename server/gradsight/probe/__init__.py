"""Runs the user's program for a few steps in its own interpreter, and turns what happened into findings."""
