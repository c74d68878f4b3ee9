"""The prefix forest and the micro-batch scheduler: pure functions on numpy arrays."""
