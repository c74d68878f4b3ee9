"""Data files and the loops that train on them, through `Trainer` and `Slot` only."""
