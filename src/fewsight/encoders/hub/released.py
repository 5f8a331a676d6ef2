"""TRANSITION: goes when its users have moved."""

from fewsight.encoders.hub.model import HubModel
from fewsight.encoders.hub.source import NotTrainableError
from fewsight.nn.flops import inference_flops


class Released:
    def __init__(self, model):
        self.model, self.config, self.name = model, model.config, model.spec

    @classmethod
    def open(cls, spec):
        model = HubModel.open(spec)
        if model.refusal:
            raise NotTrainableError(model.refusal)
        return cls(model)

    def sizes(self):
        return [config.size for config in self.model.configs()]

    def at(self, size):
        return self.config.model_copy(update={"size": size})

    def largest_size_within(self, flops):
        ladder = self.model.configs()
        return next((config for config in ladder if inference_flops(config, 3) <= flops), ladder[-1]).size

    def encoder(self, size, scaling, bands, device):
        return self.model.encoder(scaling, bands, device, "stretch", size)
