"""Lets the reference play, through any sampler."""

from collections.abc import Iterator
from contextlib import contextmanager

from modules.model.backbone import POLICY, REFERENCE, Backbone


@contextmanager
def as_reference(backbone: Backbone) -> Iterator[None]:
    """Samplers know only the policy's adapter, so the two change places."""

    def swap() -> None:
        reference = backbone.adapter_parameters(REFERENCE)
        for name, weight in backbone.adapter_parameters(POLICY).items():
            own = weight.detach().clone()
            weight.detach().copy_(reference[name].detach())
            reference[name].detach().copy_(own)

    swap()
    try:
        yield
    finally:
        swap()
