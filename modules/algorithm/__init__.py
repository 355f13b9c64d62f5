"""The algorithm's choices, and its estimators and objectives as pure functions."""
