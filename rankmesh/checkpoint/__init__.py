"""Signed, portable checkpoints, and the Hugging Face and PEFT formats. Needs no torch."""
