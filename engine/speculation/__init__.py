"""Proposers, which draft tokens, and the policy that decides how many."""
