"""An ensemble of 256 cloudy two-layer atmospheres, 128 by 128, for 27 hours."""

import torch

from mizzle.execution.tensors import Placement
from mizzle.models import QuasiGeostrophic

MEMBERS, STEPS = 256, 216


def prepare(device: str):
    model = QuasiGeostrophic(128, cloud=True)
    # The start is drawn on the CPU, so that every device runs the same one.
    start = model.initial_state(model.complete({}), torch.Generator().manual_seed(0))
    placement = Placement.parse("float64", device)
    start = {name: field.to(placement.device) for name, field in start.items()}
    params = {"upper_wind": torch.linspace(12, 18, MEMBERS, **placement.options)}

    def run():
        with placement.active(), torch.no_grad():
            end = model.advance(start, params, 0, STEPS * model.dt)
        sizes = [1e5 * end["q"].std(dim=(1, 2, 3)), end["cloud"].mean(dim=(1, 2))]
        return torch.stack(sizes)[:, ::32].cpu().numpy()

    return run
