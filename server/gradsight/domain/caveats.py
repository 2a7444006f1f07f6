"""Flags for the facts about a tensor that hover must leave out or qualify. Bits are cheap to copy.

Only `UNPROVEN_DTYPE` is the same whether or not a file is watched, so a rule may read no other.
"""

RANK = 1
SIZES = 2
DTYPE = 4
GRAD = 8
BATCHED = 16  # its rank holds only if the input of a convolution is a batch
PRESENCE = 32  # torch may have given None in its place
UNPROVEN_DTYPE = 64  # the program branches on its dtype, or a skipped pass may have changed that

INHERITED = RANK | SIZES | DTYPE | GRAD | BATCHED | UNPROVEN_DTYPE  # results inherit these
