"""Speculative decoding: the proposers of draft tokens, and the policy that sizes drafts."""
