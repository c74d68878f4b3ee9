"""The built-in sampler: the engine's layers on one device, a token at a time, with a cache."""
