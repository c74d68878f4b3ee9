"""A model's tokenizer without a trainer, for the loops that read their data before any rank starts."""

from rankmesh.trainer_rank.tokenizer import load_tokenizer

__all__ = ["load_tokenizer"]
