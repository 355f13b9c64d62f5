"""The frozen base, its adapters and the critic's head."""
