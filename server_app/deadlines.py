"""How long to wait for a site."""

FIRST_SECONDS = 6 * 3600
SECONDS_AN_IMAGE = 10  # the largest preset on a slow CPU
LEAST_SECONDS = 600
MARGIN = 10  # a round with a teacher costs several times a round of burn-in


class Deadlines:
    """Generous while a site's speed is unknown, then a multiple of the longest wait so far."""

    def __init__(self, fixed: float | None, images_a_round: int, patience: float = 0) -> None:
        self.fixed = fixed
        self.patience = patience
        """Seconds to wait for a site that is not connected, while the others could go on."""
        self._first = max(FIRST_SECONDS, SECONDS_AN_IMAGE * images_a_round)
        self._asked: set[tuple[str, str]] = set()
        self._longest: dict[str, float] = {}

    def allow(self, site: str, verb: str) -> float:
        """Seconds from the start of an exchange."""
        is_new = (site, verb) not in self._asked or verb not in self._longest
        self._asked.add((site, verb))
        if self.fixed:
            return self.fixed
        return self._first if is_new else max(LEAST_SECONDS, MARGIN * self._longest[verb])

    def record(self, verb: str, seconds: float) -> None:
        self._longest[verb] = max(self._longest.get(verb, 0), seconds)
