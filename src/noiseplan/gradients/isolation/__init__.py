"""Runs a model so that no record meets another, and keeps what each record's gradient is made of.

A record's gradient is what the model and the loss give on a batch of that record alone. `Isolator` runs
exactly that: for many records at once under `torch.vmap`, or else one after another.
"""
