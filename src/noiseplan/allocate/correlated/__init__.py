"""How later noise cancels earlier noise."""
