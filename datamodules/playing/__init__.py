"""Which tasks are played, how, and in which processes."""
