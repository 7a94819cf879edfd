"""FedAvg on sites that do not train. They move every value, since Flower sends no chunk twice."""

import random

from fedsilo import SiteHalf
from strategies.fedavg import FedAvg


class Idle(FedAvg):
    class Site(SiteHalf):
        def answer(self, verb):
            step, model = random.random() / 1000, self.received["model"]
            return {
                "model": {k: t + step if t.is_floating_point() else t for k, t in model.items()}
            }

    def round(self, state, sites):
        model = {"model": state.model}
        return self.aggregate(state, sites.call("idle", model, model))
