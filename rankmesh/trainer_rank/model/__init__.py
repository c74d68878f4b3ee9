"""One decoder for every family, written as functions of the weights so that slots can share a base."""
