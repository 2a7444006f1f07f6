"""Text, positions, parsing and edits."""
