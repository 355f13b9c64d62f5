"""Replies that must fit a JSON schema, or call strict tools: which tokens each step allows."""
