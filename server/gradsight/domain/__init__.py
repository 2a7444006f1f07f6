"""What an analysis computes with and records: no walking, no I/O."""
