"""Where to spend: measuring inputs, whitening layers and scaling their rates.

A design chooses a geometry by `rule.py`, with any `directions.py` that public inputs show. Training,
federated rounds and simulations all run it through `whitening.py`, so start there.
"""
