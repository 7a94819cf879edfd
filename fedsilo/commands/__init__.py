"""The commands. Each imports what it needs when it runs, so `--help` does not wait for PyTorch."""
