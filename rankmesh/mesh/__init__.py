"""The controller: `Trainer` and `Slot` on a Monarch process mesh."""
