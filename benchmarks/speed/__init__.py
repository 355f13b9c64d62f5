"""One whole iteration of ours against one of TRL's GRPOTrainer. docs/results.md has the method."""
