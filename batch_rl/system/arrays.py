"""The type of a numpy array in annotations."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
