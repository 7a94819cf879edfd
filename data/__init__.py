"""Reading data as its owners have it, and making synthetic data for the demos."""
