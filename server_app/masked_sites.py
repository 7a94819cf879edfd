"""The sites under secure aggregation: the server learns the mean of their updates, and no more."""

from collections.abc import Iterator

from client_app import fixed_point
from client_app.cohort import cohort_shares
from client_app.messages import LEAST_COHORT, MASK, Offer, Refusal, Reply
from fedsilo_core.errors import UserError
from fedsilo_core.wire import Groups, Tensors
from server_app.checks import Rejected, check_tensors
from server_app.experiment import Experiment
from server_app.sites import BelowQuorum, RoundSites
from strategies.base import Update


class CohortBroken(BelowQuorum):
    """Its members have spent this round's draw, so the next try needs fresh randomness."""

    def __init__(self, cause: str, *, was_spent: bool = False) -> None:
        super().__init__(cause)
        self.was_spent = was_spent
        """Before this try, which therefore is nobody's failure."""


def uses_masks(experiment: Experiment, single_updates: bool) -> bool:
    """Unless the experiment says: wherever they can be used in a deployment."""
    exchange, sites = experiment.exchange, len(experiment.training_sites)
    possible = sites >= LEAST_COHORT and not single_updates
    if exchange.masking and not possible:
        cause = f"the strategy '{experiment.strategy}' needs each site's update by itself"
        cause = cause if single_updates else f"it takes {LEAST_COHORT} sites, not {sites}"
        raise UserError(f"`exchange.masking` cannot be used: {cause}")
    masked = exchange.masking
    if masked is None:
        masked = possible and bool(experiment.deployed_sites)
    if masked and exchange.bits < 32:
        raise UserError(
            f"updates of {exchange.bits} bits cannot be masked, since each site rounds on its own "
            "scale. Remove `exchange.bits`, or set `exchange.masking = false`, which each "
            "deployed site's policy must allow"
        )
    return masked


class MaskedSites(RoundSites):
    """Each call takes two exchanges: sites offer updates, then mask them for those that did."""

    def _updates(self, verb: str, send: Groups, expect: Groups) -> Iterator[Update]:
        """Every member's update is the mean, so a rule that sums them needs no change."""
        self._offers: dict[str, Offer] = {}
        ready = list(super()._updates(verb, send, expect))
        least = max(self._roster.hellos[update.site].min_cohort for update in ready)
        if len(ready) < least:
            raise BelowQuorum(f"{len(ready)} sites are ready, and a masked sum takes {least}")
        total = self._sum(expect)
        mean = fixed_point.from_integers(total, expect, send.get("model", {}), len(ready))
        del total
        try:
            check_tensors(mean, expect, self._roles)
        except Rejected as flaw:
            raise CohortBroken(f"in the sites' sum, {flaw}") from None
        shares = cohort_shares(self._offers.values(), self._options, self._quorum)
        for update in ready:
            yield Update(update.site, shares[update.site], mean, update.losses)

    def _contents(self, reply: Reply, tensors: Groups, send: Groups, expect: Groups) -> Groups:
        offer = reply.offer
        if not offer or (offer.site, offer.examples) != (reply.site, reply.examples):
            raise Rejected("it made no sound offer")
        if offer.layout != fixed_point.layout_digest(expect):
            raise Rejected("its update has other tensors than the strategy expects")
        self._offers[offer.site] = offer
        if reply.fresh:
            self.rows[offer.site]["fresh_randomness"] = True
        return {}

    def _sum(self, expect: Groups) -> Tensors:
        total, cohort = fixed_point.empty_sum(expect), tuple(self._offers.values())
        lost: dict[str, Rejected] = {}
        for site, outcome in self._exchange(list(self._offers), MASK, {}, cohort=cohort):
            try:
                if isinstance(outcome, Rejected):
                    raise outcome
                check_tensors(outcome[1], {"masked": total}, {})
            except Rejected as rejection:
                lost[site] = rejection
            else:
                for name, vector in total.items():
                    vector += outcome[1]["masked"][name]
            del outcome
        if lost:
            raise CohortBroken(
                "; ".join(f"{site}: {rejection}" for site, rejection in lost.items()),
                was_spent=all(why.refusal is Refusal.MASKED_BEFORE for why in lost.values()),
            )
        if not fixed_point.masks_cancelled(total):
            raise CohortBroken("the sites' masks do not cancel")
        return total
