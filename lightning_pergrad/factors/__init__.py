"""Compact forms of a batch of per-example gradients, and the kernels that reduce them."""

from lightning_pergrad.factors.combined import Sum, combine
from lightning_pergrad.factors.conv import Conv, ConvGeometry
from lightning_pergrad.factors.dense import Computed, Dense, RankOne, Summed
from lightning_pergrad.factors.factor import Factor, Fusable, squared_norm, widen
from lightning_pergrad.factors.outer import Outer
from lightning_pergrad.factors.scattered import Scattered
from lightning_pergrad.factors.views import Folded, Partitioned, Placed, Scaled, permute

__all__ = [
    "Computed",
    "Conv",
    "ConvGeometry",
    "Dense",
    "Factor",
    "Folded",
    "Fusable",
    "Outer",
    "Partitioned",
    "Placed",
    "RankOne",
    "Scaled",
    "Scattered",
    "Sum",
    "Summed",
    "combine",
    "permute",
    "squared_norm",
    "widen",
]
