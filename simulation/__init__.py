"""Simulating a federation on one machine: the resource plan and the launcher."""
