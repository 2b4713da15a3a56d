from .emulation import main_effects as main_effects
from .emulation import sobol_indices as sobol_indices
from .emulation import validation as validation
from .filters import filter_errors as filter_errors
from .filters import innovations as innovations
from .filters import rank_histogram as rank_histogram
from .posterior import marginals as marginals
