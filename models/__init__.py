"""The physics models that ship with mizzle."""

from mizzle.models.advection.calibration import cloud_advection
from mizzle.models.advection.dynamics import CloudAdvection
from mizzle.models.advection.synthetic import make_cloud_sequence
from mizzle.models.one_cloud import one_cloud

__all__ = ["CloudAdvection", "cloud_advection", "make_cloud_sequence", "one_cloud"]
