"""One formula for NumPy arrays and PyTorch tensors, through the array API."""

from typing import Any

import numpy as np


def array_namespace(*arrays: Any) -> Any:
    """The module of array functions for these arrays, which are all of one kind."""
    # NumPy 2 follows the standard as it is, and the library's wrapper for it is slow to import.
    if all(isinstance(it, np.ndarray | np.generic) for it in arrays):
        return np
    import array_api_compat

    return array_api_compat.array_namespace(*arrays)
