"""The ServerApp: the experiment, the round loop, reply checks and the run folder."""
