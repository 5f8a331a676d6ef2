import pytest
import torch
from scipy.spatial.distance import cdist

from fewsight.methods.sgc import GRAPH_LAYERS, TopKPool, adjacency, nearest_tokens
from tests.tiny import assert_same_value_and_gradients


@pytest.fixture
def tokens():
    torch.manual_seed(0)
    return torch.randn(2, 9, 6, requires_grad=True)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("k", [1, 4, 20])
def test_neighbours_equal_scipys(tokens, metric, k):
    for nodes, found in zip(tokens.detach(), nearest_tokens(tokens, k, metric), strict=True):
        assert found.tolist() == cdist(nodes, nodes, metric).argsort(axis=1)[:, 1 : k + 1].tolist()


def oracle_of(kind, ours):
    from torch_geometric import nn as geometric

    if kind == "gin":
        theirs = geometric.GINConv(torch.nn.Identity())
        theirs.nn = ours.mlp
    elif kind == "sage":
        theirs = geometric.SAGEConv(6, 6)
        theirs.lin_l, theirs.lin_r = ours.neighbours, ours.own
    else:
        theirs = geometric.GCNConv(6, 6)
        theirs.lin.weight, theirs.bias = ours.linear.weight, ours.linear.bias
    return theirs


@pytest.mark.sweep
@pytest.mark.parametrize("kind", GRAPH_LAYERS)
def test_layers_equal_torch_geometrics(tokens, kind):
    ours, edges, weights = GRAPH_LAYERS[kind](6), adjacency(tokens, 3, "euclidean"), torch.randn(2, 9, 6)
    theirs = oracle_of(kind, ours)
    expected = torch.stack(
        [theirs(x, joined.nonzero().T.flip(0)) for x, joined in zip(tokens, edges, strict=True)]
    )
    inputs = [tokens, *ours.parameters()]
    assert_same_value_and_gradients((ours(tokens, edges) * weights).sum(), (expected * weights).sum(), inputs)
    means = ours.mean_output(tokens, edges), expected.mean(dim=1)
    assert_same_value_and_gradients(*((mean * weights[:, 0]).sum() for mean in means), inputs)


def test_top_k_pooling_equals_a_loop(tokens):
    pool = TopKPool(6, 1 / 3)
    expected = []
    for nodes in tokens:
        scored = sorted(
            ((pool.scorer(node).sigmoid(), node) for node in nodes), key=lambda pair: -pair[0].item()
        )
        expected.append(sum(score * node for score, node in scored[:3]) / 3)
    assert_same_value_and_gradients(
        pool(tokens).sum(), torch.stack(expected).sum(), [tokens, pool.scorer.weight]
    )
