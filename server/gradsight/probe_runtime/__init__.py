"""The part of the probe that runs in the user's interpreter, where gradsight is not installed.

It imports only the standard library and torch, itself only relatively, and runs on Python 3.8.
"""
