"""Rewards and win rates from a judge, for tasks that have no answer key."""
