"""Other machines: their certificates, the worker that runs on each, and how a controller talks to it."""
