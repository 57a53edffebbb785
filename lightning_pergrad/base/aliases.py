"""Names of types that the statistics, the samples and the dashboard share. This module does not import torch."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Json = dict[str, Any]
SampleId = int | str
