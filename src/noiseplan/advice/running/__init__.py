"""What `fit`, `tune` and `standardise` share: one loop, one folder and one set of checks."""
