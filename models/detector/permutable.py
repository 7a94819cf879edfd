"""The hidden layers of the detector's two heads, and the layers that read each."""

from models.optional import HiddenLayer


def _layer(head: str, name: str, *readers: str) -> HiddenLayer:
    rows = (f"{head}.{name}.weight", f"{head}.{name}.bias")
    return HiddenLayer(rows, tuple(f"{head}.{reader}.weight" for reader in readers))


HIDDEN_LAYERS = (
    _layer("proposal_head", "hidden", "objectness", "gaussians"),
    _layer("region_head", "first", "second"),
    _layer("region_head", "second", "logits", "gaussians"),
)
