"""The part of `rankmesh profile` that runs the engine."""
