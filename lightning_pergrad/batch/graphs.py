"""torch_geometric's batches, in which each graph is an example."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from lightning_pergrad.base.containers import children, is_graph, rebuilt
from lightning_pergrad.base.torch_internals import graph_slices
from lightning_pergrad.batch.description import Claims, Field, has_rows, rows_of
from lightning_pergrad.batch.origin import HostValues
from lightning_pergrad.tracing.owners import Ids, Owners

ONE_GRAPH = (
    "The batch is one graph, or a sample from one. Its nodes exchange messages and have no gradients of their own, so "
    "it has no examples to compare. For a dataset of graphs use torch_geometric's DataLoader, and each is an example"
)
ONE_EXAMPLE = "the batch is one graph, which is one example. Its nodes have no gradients of their own."


def is_sparse_graph(node: Any) -> bool:
    """A dense batch, which cannot count its graphs, is a container of stacked tensors like any other."""
    return is_graph(node) and (hasattr(node, "num_graphs") or not hasattr(type(node), "num_graphs"))


def count_graphs(graphs: Any) -> int | None:
    """`None` for a graph that is no batch of graphs."""
    return int(graphs.num_graphs) if hasattr(type(graphs), "num_graphs") else None


def claim_graphs(claims: Claims, graphs: Any, size: int, values: HostValues) -> None:
    """Nodes, edges and labels go by the slices that the collation noted, which stay on the host."""
    owners, is_as_collated = {}, True
    for store in graphs.stores:
        noted = graph_slices(graphs, store)
        slices, is_as_collated = noted or {}, is_as_collated and noted is not None
        for key, tensor in store.items():
            if not isinstance(tensor, Tensor) or not tensor.ndim or key in ("batch", "ptr"):
                continue
            dim, ends = graphs.__cat_dim__(key, tensor, store) or 0, slices.get(key)
            if not isinstance(dim, int):
                continue
            dim %= tensor.ndim
            if isinstance(ends, Tensor) and ends.shape == (size + 1,) and has_rows(tensor, dim, int(ends[-1])):
                owners[id(tensor)] = dim, np.repeat(np.arange(size), np.diff(values(ends)))
                continue
            is_as_collated &= key not in slices
            if (ids := _added_later(store, tensor, dim, size, values)) is not None:
                owners[id(tensor)] = dim, ids
    contents = children(graphs) or []
    for (_, key), tensor in contents:
        # An index only says which rows meet. Anchored, its largest value would count as a mix of all graphs.
        if id(tensor) in owners and not (key.endswith("index") or key.endswith("_batch")):
            dim, ids = owners[id(tensor)]
            claims.fields.append(Field(tensor, dim, Owners(ids)))

    def cut(position: int) -> Any:
        if is_as_collated:
            return graphs.get_example(position)
        parts = [(key, rows_of(t, *owners[id(t)], position) if id(t) in owners else None) for key, t in contents]
        return rebuilt(graphs, parts)

    claims.cuts[id(graphs)] = cut


def _added_later(store: Mapping[str, Any], tensor: Tensor, dim: int, size: int, values: HostValues) -> Ids | None:
    """A tensor that a transform made after the collation has a row for each node, each edge or each graph."""
    nodes, edges = store.get("batch"), store.get("edge_index")
    if nodes is not None and has_rows(tensor, dim, len(nodes)):
        return values(nodes)
    if nodes is not None and edges is not None and has_rows(tensor, dim, edges.shape[-1]):
        return np.asarray(values(nodes)[values(edges)[0]])
    return np.arange(size) if has_rows(tensor, dim, size) else None
