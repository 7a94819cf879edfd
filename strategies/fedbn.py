"""FedBN (Li et al. 2021): each site keeps its own BatchNorm layers.

The target is no site and has none of its own. So the global model takes the mean of the sites'
layers, with statistics that are estimated anew on the target's images.
"""

from collections.abc import Mapping

from pydantic import Field

from fedsilo_core.settings import Whole
from fedsilo_core.wire import Groups
from models.roles import Role, copy_tensors, load_tensors
from strategies.averaging import mean_of
from strategies.base import Needs, SiteHalf, Sites, State, Strategy
from strategies.target_statistics import adapt_statistics


class OwnNormSite(SiteHalf):
    @classmethod
    def local_keys(cls, roles: Mapping[str, Role]) -> set[str]:
        own = (Role.NORM, Role.STATISTIC, Role.COUNTER)
        return {key for key, role in roles.items() if role in own}

    def finish(self, reply: Groups) -> Groups:
        own = copy_tensors(self.work.model, self.local_keys(self.work.roles))
        return {"model": reply["model"] | own}


class FedBn(Strategy):
    """FedAvg, except that sites never take over the global BatchNorm layers."""

    class Options(Strategy.Options):
        target_images: Whole = Field(
            128, description="target images for the global statistics; 0 takes the sites' mean"
        )

    Site = OwnNormSite
    needs = Needs(norm_layers=True)

    def round(self, state: State, sites: Sites) -> State:
        mean = mean_of(sites.call("train", {"model": state.model}, {"model": state.model}))
        model = self.work.model
        load_tensors(model, mean.result())
        adapt_statistics(self.work, model, self.options.target_images)
        keys = [key for key, role in self.work.roles.items() if role is Role.STATISTIC]
        return state.next(mean.result() | copy_tensors(model, keys), weights=mean.shares())
