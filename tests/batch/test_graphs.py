import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pergrad import PerGradCallback, capture
from lightning_pergrad.batch.description import BatchFormat
from lightning_pergrad.batch.reading import read_batch
from tests import oracle
from tests.batch.forms import Case, Frozen, norm
from tests.training import fit

pyg = pytest.importorskip("torch_geometric")
gnn, Data, collate = pyg.nn, pyg.data.Data, pyg.data.Batch.from_data_list


def graphs(count=7):
    def graph(n, k):
        edges = torch.randint(n, (2, 3 * k % 11))
        attributes = torch.randn(edges.shape[1], 4)
        return Data(torch.randn(n, 4), edges, attributes, torch.tensor([k % 2]), target=torch.randn(n, 4))

    return [graph(2 + 3 * k % 5, k) for k in range(count)]


def classifier(conv, pool, with_edges=False):
    def loss(net, b):
        nodes = net.conv(net.embed(b.x), b.edge_index, *[b.edge_attr] * with_edges).tanh()
        return F.cross_entropy(net.head(pool(net, nodes, b)), b.y)

    net = nn.ModuleDict({"embed": nn.Linear(4, 4), "conv": conv, "head": nn.Linear(4, 2)})
    return Case(net, graphs(), collate, loss)


def assert_exact(case, batches=([0, 1, 2, 3], [3, 2, 1, 0], [1, 0, 3, 2], [6, 4, 5])):
    """The first batches have the same shapes, and other owners."""
    for ids in batches:
        case.net.zero_grad()
        with capture(case.net, batch := collate([case.data[i] for i in ids])) as step:
            step.backward(case.loss(case.net, batch))
        assert (step.uncovered, step.coupled) == ({}, [])
        oracle.assert_close(step.norms, case.norms(ids))


def mean_pool(net, nodes, b):
    return gnn.global_mean_pool(nodes, b.batch)


CONVOLUTIONS = {
    "GCN": lambda: gnn.GCNConv(4, 4),
    "SAGE": lambda: gnn.SAGEConv(4, 4),
    "SAGE max": lambda: gnn.SAGEConv(4, 4, "max"),
    "GAT": lambda: gnn.GATConv(4, 2, 2),
    "GIN": lambda: gnn.GINConv(nn.Linear(4, 4), train_eps=True),
    "Graph": lambda: gnn.GraphConv(4, 4),
    "Cheb": lambda: gnn.ChebConv(4, 4, 3),
    "Edge": lambda: gnn.EdgeConv(nn.Linear(8, 4)),
    "GatedGraph": lambda: gnn.GatedGraphConv(4, 2),
    "GATv2 edges": lambda: gnn.GATv2Conv(4, 2, 2, edge_dim=4),
    "GINE edges": lambda: gnn.GINEConv(nn.Linear(4, 4), edge_dim=4),
    "Transformer edges": lambda: gnn.TransformerConv(4, 2, 2, edge_dim=4),
    "NN edges": lambda: gnn.NNConv(4, 4, nn.Linear(4, 16)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_is_exact_by_graph(name):
    assert_exact(classifier(CONVOLUTIONS[name](), mean_pool, name.endswith("edges")))


def top_k(net, nodes, b):
    nodes, _, _, batch, *_ = net.pool(nodes, b.edge_index, batch=b.batch)
    return gnn.global_add_pool(nodes, batch)


def normalised(net, nodes, b):
    return gnn.global_max_pool(net.pool(nodes, b.batch), b.batch)


def aggregated(net, nodes, b):
    return net.pool(nodes, b.batch)[:, :4]


POOLINGS = {
    "add": (nn.Identity, lambda net, nodes, b: gnn.global_add_pool(nodes, b.batch)),
    "max": (nn.Identity, lambda net, nodes, b: gnn.global_max_pool(nodes, b.batch)),
    "dense": (nn.Identity, lambda net, nodes, b: pyg.utils.to_dense_batch(nodes, b.batch)[0].sum(1)),
    "attention": (lambda: gnn.AttentionalAggregation(nn.Linear(4, 1)), aggregated),
    "Set2Set": (lambda: gnn.Set2Set(4, 2), aggregated),
    "TopK": (lambda: gnn.TopKPooling(4), top_k),
    "SAG": (lambda: gnn.SAGPooling(4), top_k),
    "GraphNorm": (lambda: gnn.GraphNorm(4), normalised),
    "LayerNorm": (lambda: gnn.LayerNorm(4), normalised),
}


@pytest.mark.parametrize("name", POOLINGS)
def test_a_pooling_is_exact_by_graph(name):
    case = classifier(gnn.SAGEConv(4, 4), POOLINGS[name][1])
    case.net["pool"] = POOLINGS[name][0]()
    assert_exact(case)


def test_a_loss_over_nodes_is_exact_by_graph():
    def loss(net, b):
        return F.mse_loss(net(b.x, b.edge_index), b.target, reduction="sum") / b.num_graphs

    assert_exact(Case(gnn.GCNConv(4, 4), graphs(), collate, loss))


def test_heterogeneous_graphs():
    def graph(k):
        data = pyg.data.HeteroData(y=torch.tensor([k % 2]))
        data["a"].x, data["b"].x = torch.randn(2 + k % 3, 4), torch.randn(4 - k % 2, 3)
        data["a", "to", "b"].edge_index = torch.randint(2, (2, 3 + k))
        return data

    def loss(net, b):
        return F.cross_entropy(gnn.global_mean_pool(net(b.x_dict, b.edge_index_dict)["b"], b["b"].batch), b.y)

    net = gnn.HeteroConv({("a", "to", "b"): gnn.SAGEConv((4, 3), 2)})
    case = Case(net, [graph(k) for k in range(7)], collate, loss)
    for step in case.fit(max_epochs=1).values():
        oracle.assert_close(step.norms, case.norms(step.sample_ids))


def test_ids_come_through_the_graph_loader_and_a_hook_that_adds_features():
    class Hooked(Frozen):
        def on_after_batch_transfer(self, batch, _):
            batch.extra = batch.x.square()
            return batch

    case = classifier(gnn.GCNConv(4, 4), mean_pool)
    for task in Frozen, Hooked:
        steps = fit(task(case.net, case.loss), pyg.loader.DataLoader(case.data, 3, shuffle=True), max_epochs=2)
        assert len(steps) == 6
        for step in steps.values():
            oracle.assert_close(step.norms, case.norms(step.sample_ids))


def test_an_example_is_its_graph():
    data = graphs()
    example = read_batch(collate(data), BatchFormat()).example(3)
    assert all(torch.equal(example[key], data[3][key]) for key in ("x", "edge_index", "y"))


def test_batch_norm_and_an_edge_between_graphs_are_not_passed_over():
    case = classifier(gnn.GINConv(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), mean_pool)
    with capture(case.net, batch := collate(case.data)) as step:
        step.backward(case.loss(case.net, batch))
    assert "batch normalisation" in step.coupled[0]
    case = classifier(gnn.SAGEConv(4, 4), mean_pool)
    batch.edge_index[1, 0] = batch.num_nodes - 1
    with capture(case.net, batch) as step:
        step.backward(case.loss(case.net, batch))
    assert step.coupled


def test_one_graph_is_said_to_have_no_examples(capsys):
    task = Frozen(gnn.GCNConv(4, 4), lambda net, b: F.mse_loss(net(b.x, b.edge_index), b.target))
    with pytest.warns(UserWarning, match="one graph.*no examples"):
        assert not fit(task, graphs(2), PerGradCallback())
    assert len(fit(task, pyg.loader.DataLoader(graphs(1)))[0].norms) == 1
    assert "one graph, which is one example" in capsys.readouterr().out


def test_a_dense_batch_is_stacked():
    def loss(net, b):
        return F.cross_entropy(net(b.x, b.adj).mean(1), b.y.flatten())

    data = [Data(torch.randn(5, 4), adj=torch.rand(5, 5), y=torch.tensor([k % 2])) for k in range(6)]
    loader = pyg.loader.DenseDataLoader(data, 3, shuffle=True)
    case = Case(gnn.DenseSAGEConv(4, 2), data, loader.collate_fn, loss)
    for step in fit(Frozen(case.net, loss), loader).values():
        oracle.assert_close(step.norms, case.norms(step.sample_ids))


def test_a_graph_that_all_examples_share():
    net, x, (graph,) = gnn.GCNConv(4, 2), torch.randn(3, 2, 4), graphs(1)
    with capture(net, (x, graph)) as step:
        step.backward(net(x, graph.edge_index).square().mean())
    want = [norm(net, net(row, graph.edge_index).square().mean()) for row in x]
    oracle.assert_close(step.norms, torch.stack(want))


def test_a_virtual_node_and_features_from_degrees():
    def loss(net, b):
        degrees = pyg.utils.degree(b.edge_index[0], b.num_nodes, torch.long)
        nodes = net.degree(degrees) + net.virtual(torch.zeros(b.num_graphs, dtype=torch.long))[b.batch]
        return F.cross_entropy(gnn.global_mean_pool(net.conv(nodes + b.x, b.edge_index), b.batch), b.y)

    net = nn.ModuleDict({"degree": nn.Embedding(11, 4), "virtual": nn.Embedding(1, 4), "conv": gnn.SAGEConv(4, 2)})
    assert_exact(Case(net, graphs(), collate, loss))


def test_graphs_without_features():
    def loss(net, b):
        nodes = net(torch.ones(b.num_nodes, 4), b.edge_index)
        return F.cross_entropy(gnn.global_add_pool(nodes, b.batch), b.y)

    data = [Data(edge_index=each.edge_index, y=each.y, num_nodes=each.num_nodes) for each in graphs()]
    assert_exact(Case(gnn.GraphConv(4, 2), data, collate, loss))
