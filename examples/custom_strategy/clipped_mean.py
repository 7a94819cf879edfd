"""Try it: fedsilo run demo-detection --set strategy=clipped_mean.py:ClippedMean"""

from pydantic import Field

from fedsilo import Strategy, WeightedMean


class ClippedMean(Strategy):
    """FedAvg in which no site moves a weight by more than `limit` in a round."""

    class Options(Strategy.Options):
        limit: float = Field(0.05, gt=0)

    def aggregate(self, state, updates):
        mean, limit = WeightedMean(), self.options.limit
        for update in updates:
            model = dict(update.model)
            for key in self.work.trainable:
                model[key] = model[key].clamp(state.model[key] - limit, state.model[key] + limit)
            mean.add(update.site, model, update.weight)
        return state.next(mean.result(), weights=mean.shares())
