"""This folder is on the PYTHONPATH of the program's children, so it holds nothing else."""
