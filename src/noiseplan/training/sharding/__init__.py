"""A model under torch's `fully_shard`: who holds which entries, and how a pass gets whole weights."""
