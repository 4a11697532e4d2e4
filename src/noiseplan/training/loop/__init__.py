"""Follows a batch through a hand-written loop, which may only do what keeps its records apart.

`watch.py` hands each of torch's operations to `follower.py`, which gives the result one of `marks.py`: by the
list in `safe.py`, by running it on each record (`unlisted.py`), or as a sum or a mean (`totals.py`).
`calls.py` runs the model on each record alone, and `backward.py` starts from each record's own loss.

Two things carry no mark. `exits.py` and `numbers.py` follow what leaves torch, and `padding.py` follows how
far one record pads another.
"""
