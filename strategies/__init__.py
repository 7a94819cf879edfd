"""How sites train together: one file an algorithm, with both its halves."""
