from .areas import area_mean as area_mean
from .automatic import to_observations as to_observations
from .base import Operator as Operator
from .frames import Frame as Frame
from .interpolation import interpolate as interpolate
from .regridding import regrid as regrid
from .time_means import anomalies as anomalies
from .time_means import time_mean as time_mean
