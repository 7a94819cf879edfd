"""A deployment's centre: the kits, the SuperLink behind its TLS front, and the way to the sites."""
