"""The engine of one rank, and the commands that drive a set of them. Needs no Monarch."""
