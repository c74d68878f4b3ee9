"""Generating text from a slot: the policy, the publishing of its versions, and what samplers have in common."""
