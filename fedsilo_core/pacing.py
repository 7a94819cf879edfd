"""How often to ask for something that comes over a network."""

import time


def pause_after(start: float) -> float:
    """Seconds until the next poll: a twentieth of the wait since the monotonic time `start`."""
    return min(max((time.monotonic() - start) / 20, 0.05), 2.0)
