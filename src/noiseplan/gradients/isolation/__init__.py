"""Runs a model so that no record meets another, and keeps what each record's gradient is made of.

A record's gradient is what the model and the loss give on a batch of that record alone. `Isolator` runs
exactly that: for many records at once under `torch.vmap`, or else one after another.

Read `isolator.py`, `passes.py`, `tapping.py`, `taps.py`, `layers.py` and `state.py`, in that order. The other
files make fused layers, gradient checkpointing and torch.compile work inside a pass.
"""
