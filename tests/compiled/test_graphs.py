import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import graph_break
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from lightning_pergrad import capture
from lightning_pergrad.compiled import variant
from tests.compiled.graphs import Backend, assert_inside, refusal, step_of
from tests.oracle import Net, assert_close, gradients, norms_of, per_example, squares


def mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.LayerNorm(9), nn.Tanh(), nn.Linear(9, 6))


def floats(size=5, length=7):
    return (torch.randn(size, length, 6),)


def tokens(size=5, length=7):
    return (torch.randint(20, (size, length)),)


def tied(middle=lambda x: x):
    def run(m, ids):
        return F.linear(m.body(middle(m.table(ids) + m.positions[: ids.shape[1]])), m.table.weight)

    return Net(run, table=nn.Embedding(20, 6), positions=torch.randn(40, 6), body=mlp())


def broken(x):
    graph_break()
    return x


def vision():
    def run(m, x):
        x = torch.cat([m.token.expand(len(x), 1, 6), x], 1)
        return m.body(broken(x))[:, 0]

    return Net(run, token=torch.randn(1, 1, 6), body=nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True))


MODELS = {
    "mlp": (mlp, floats),
    "convolutions": (
        lambda: nn.Sequential(nn.Conv1d(7, 4, 3), nn.BatchNorm1d(4).eval(), nn.ReLU(True), nn.Conv1d(4, 4, 1)),
        floats,
    ),
    "tied": (tied, tokens),
    "tied across a break": (lambda: tied(broken), tokens),
    "in place after a break": (lambda: Net(lambda m, x: m.b(broken(m.a(x)).relu_()), a=mlp(), b=mlp()), floats),
    "a view across a break": (lambda: Net(lambda m, x: m.b(broken(m.a(x)[:, 1:])), a=mlp(), b=mlp()), floats),
    "time first across a break": (
        lambda: Net(lambda m, x: m.b(broken(m.a(x.transpose(0, 1)))).transpose(0, 1), a=mlp(), b=mlp()),
        lambda: floats(5, 5),
    ),
    "used twice": (lambda: Net(lambda m, x: m.a(m.a(x)), a=mlp()), floats),
    "checkpoint": (lambda: Net(lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=False)), a=mlp(), b=mlp()), floats),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_compiled_model_is_measured_inside_its_graphs(name, large):
    (build, batch), backend = MODELS[name], Backend()
    model, compiled = build(), torch.compile(squares, backend=backend)
    for _ in range(3):
        assert_inside(model, batch(), compiled)
    assert backend.runs >= 3


def test_a_class_token_belongs_to_the_example_that_a_later_graph_gives_it_to(large):
    model, backend = vision(), Backend()
    assert_inside(model, floats(), torch.compile(squares, backend=backend), inside=False)
    assert backend.runs


def test_full_gradients_come_out_of_a_graph():
    assert_inside(tied(), tokens(), torch.compile(squares, backend=Backend(), fullgraph=True), grads=True)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_each_block_may_be_compiled_and_checkpointed(reentrant, large):
    def run(m, x):
        x = m.first(x)
        for block in m.blocks:
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        return x

    model, backend = (
        Net(run, first=nn.Linear(6, 6), blocks=nn.ModuleList(Net(lambda m, x: x + m.f(x), f=mlp()) for _ in range(2))),
        Backend(),
    )
    batch = floats()
    want = norms_of(per_example(model, batch))
    for block in model.blocks:
        block.compile(backend=backend)
    for _ in range(3):
        assert_close(step_of(model, batch, squares).param_norms, want)
    assert len(backend.backwards) == 1


def test_lengths_and_batch_sizes_share_one_variant(large):
    model, backend = tied(broken), Backend()
    compiled = torch.compile(squares, backend=backend, dynamic=True)
    assert_inside(model, tokens(5, 9), compiled)
    made = len(backend.forwards), counters["stats"]["unique_graphs"]
    for sizes in [(5, 12), (3, 12), (4, 4), (7, 30), (2, 11)]:
        assert_inside(model, tokens(*sizes), compiled)
    assert (len(backend.forwards), counters["stats"]["unique_graphs"]) == made


def test_owners_that_are_regular_by_chance_are_not_trusted_at_other_sizes():
    def losses(m, x):
        return m(x.reshape(x.shape[1], len(x), 6)).reshape(len(x), -1).square().sum(1)

    model, compiled = mlp(), torch.compile(losses, backend=Backend(), dynamic=True)
    for sizes in [(4, 8), (4, 12), (4, 3)]:
        assert_inside(model, floats(*sizes), compiled, losses)


def test_plain_and_measured_steps_take_turns_without_compiling_again():
    model, backend, batch = mlp(), Backend(), floats()
    compiled = torch.compile(squares, backend=backend)
    plain = gradients(model, lambda: compiled(model, *batch).mean())
    step_of(model, batch, compiled)
    gradients(model, lambda: compiled(model, *batch).mean())
    made = len(backend.forwards), len(backend.backwards)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(4):
            assert_inside(model, batch, compiled)
            assert all(map(torch.equal, plain.values(), (p.grad for p in model.parameters())))
            gradients(model, lambda: compiled(model, *batch).mean())
    assert (len(backend.forwards), len(backend.backwards)) == made


def test_our_part_of_a_graph_never_asks_the_device(large):
    backend = Backend()
    assert_inside(tied(), tokens(), torch.compile(squares, backend=backend))
    tags = {tag for node in backend.backwards[-1].graph.nodes for tag in getattr(node.target, "tags", ())}
    assert tags
    assert tags.isdisjoint({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})


@pytest.mark.parametrize("is_large", [False, True])
def test_a_network_that_is_called_twice_keeps_its_cross_terms(is_large, request):
    model, network = mlp(), torch.compile(lambda m, x: m(x), backend=Backend())

    def twice(call):
        return lambda m, x: (call(m, x) * call(m, x.flip(1))).sum((1, 2))

    if is_large:
        request.getfixturevalue("large")
        assert "from the next step on" in step_of(model, floats(), twice(network)).uncovered["0.weight"]
    assert_inside(model, floats(), twice(network), twice(lambda m, x: m(x)))


def test_a_hook_that_changes_a_gradient_is_noticed(large):
    model = mlp()
    model[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    assert list(step_of(model, floats(), torch.compile(squares, backend=Backend())).uncovered) == ["0.weight"]


def test_close_pairs_in_one_use_are_named_and_then_exact(large):
    def losses(m, x):
        near, far = m(torch.cat([x, x + 1e-3], 1)).tanh().chunk(2, 1)
        return ((near - far) * 1e3).square().sum((1, 2))

    model, batch = nn.Linear(256, 256, bias=False), (torch.randn(4, 6, 256),)
    compiled = torch.compile(losses, backend=Backend())
    assert "from the next step on" in step_of(model, batch, compiled).uncovered["weight"]
    assert_inside(model, batch, compiled, losses, rtol=2e-3)


def test_coupling_is_reported_from_inside():
    def loss(m, x, y):
        return F.cross_entropy(m(x).flatten(0, 1), y.flatten())

    model, compiled, (x,), y = mlp(), torch.compile(loss, backend=Backend()), floats(), torch.randint(6, (5, 7))
    assert not step_of(model, (x, y), compiled).coupled
    y[0, :3] = -100
    assert "unequal numbers" in step_of(model, (x, y), compiled).coupled[0]
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(7))
    assert "batch normalisation" in step_of(model, (x, y), compiled).coupled[0]


def test_on_a_cpu_a_weight_gradient_that_is_formed_by_example_is_not_computed_again(large):
    model, backend = nn.Linear(24, 24, bias=False), Backend()
    assert_inside(model, (torch.randn(4, 400, 24),), torch.compile(squares, backend=backend))
    targets = [str(node.target) for node in backend.backwards[-1].graph.nodes]
    assert (targets.count("aten.bmm.default"), targets.count("aten.mm.default")) == (1, 0)


def test_a_float_that_changes_on_every_step_needs_no_further_variant():
    model, backend, state = mlp(), Backend(), {"weight": 0.1}

    def losses(m, x):
        return squares(m, x) + state["weight"] * m(x).abs().sum((1, 2))

    compiled = torch.compile(losses, backend=backend)
    for _ in range(5):
        state["weight"] += 0.25
        assert_inside(model, floats(), compiled, losses)
    assert len(backend.backwards) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_teacher_is_followed_and_runs_its_own_graph(mode):
    teacher, backend = mlp(), Backend()

    def distil(teach):
        def losses(m, x):
            with mode():
                hint = teach(x)
            return squares(m, hint.clone())

        return losses

    assert_inside(mlp(), floats(), distil(torch.compile(teacher, backend=backend)), distil(teacher))
    assert len(backend.forwards) == 1


def test_several_measurements_share_a_variant(large):
    model, batch, compiled = mlp(), floats(), torch.compile(squares, backend=Backend())
    want = norms_of(per_example(model, batch))
    model.zero_grad()
    with capture(model[0], batch) as first, capture(model[3], batch) as last:
        last.watch(first.watch(compiled(model, *batch).mean())).backward()
    assert refusal(first) is None
    assert_close(first.param_norms["weight"], want["0.weight"])
    assert_close(last.param_norms["weight"], want["3.weight"])


def test_autocast():
    def losses(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return squares(m, x).float()

    assert_inside(mlp(), floats(), torch.compile(losses, backend=Backend()), losses, rtol=3e-2)


def test_a_graph_that_routes_by_value_runs_eagerly_and_exactly():
    def losses(m, x):
        order = x.sum((1, 2)).argsort()
        return m(x[order])[order.argsort()].square().sum((1, 2))

    step = assert_inside(mlp(), floats(), torch.compile(losses, backend=Backend()), losses, inside=False)
    assert "values of an index" in str(refusal(step))


def test_after_a_failure_of_ours_the_step_runs_as_it_was_compiled(monkeypatch):
    monkeypatch.setattr(variant.Variant, "compile", lambda *_: 1 / 0)
    model, batch, backend = mlp(), floats(), Backend()
    compiled, plain = torch.compile(squares, backend=backend), gradients(model, lambda: squares(model, *batch).mean())
    assert "ZeroDivisionError" in step_of(model, batch, compiled).uncovered["0.weight"]
    assert backend.runs == 1
    assert_close({name: p.grad for name, p in model.named_parameters()}, plain)
    assert_inside(model, batch, compiled, inside=False)


def test_a_backend_without_aot_autograd_runs_under_the_tracer():
    calls = []
    compiled = torch.compile(squares, backend=lambda module, _: lambda *args: (calls.append(1), module(*args))[1])
    for _ in range(3):
        assert_inside(tied(), tokens(), compiled)
    assert len(calls) == 3


def test_torch_cond_trains_as_without_us():
    model = Net(lambda m, x: m.b(torch.cond(m.flag > 0, torch.sin, torch.cos, (m.a(x),))), a=mlp(), b=mlp())
    model.flag, batch = torch.ones(()), floats()
    plain, want = gradients(model, lambda: squares(model, *batch).mean()), norms_of(per_example(model, batch))
    for _ in range(3):
        step = step_of(model, batch, squares)
        assert_close({name: p.grad for name, p in model.named_parameters()}, plain)
        assert_close(step.param_norms, {name: want[name] for name in want if name not in step.uncovered})
        assert "a.0.weight" in step.param_norms


def test_compiled_flex_attention_stays_compiled():
    def run(m, x, attend):
        with torch.no_grad():  # The CPU has no backward for it.
            x = attend(*[x[:, None]] * 3)[:, 0]
        return m.head(x).square().sum((1, 2))

    model, backend = Net(None, head=mlp()), Backend()
    attend, plain = torch.compile(flex_attention, backend=backend), F.scaled_dot_product_attention
    step = assert_inside(model, floats(), lambda m, x: run(m, x, attend), lambda m, x: run(m, x, plain))
    assert len(backend.forwards) == 1
    assert not step.coupled


def test_inductor_draws_the_same_dropout_and_honours_options(large):
    model, batch = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.Linear(6, 3)), floats()
    seen = []
    compiled = torch.compile(squares, options={"post_grad_custom_post_pass": seen.append})
    want = norms_of(per_example(model, batch, compiled))
    plain, stream = gradients(model, lambda: compiled(model, *batch).mean()), torch.get_rng_state()
    for _ in range(2):
        model.zero_grad()
        torch.manual_seed(1)
        with capture(model, batch) as step:
            step.backward(compiled(model, *batch).mean())
        assert refusal(step) is None
        assert torch.equal(stream, torch.get_rng_state())
        assert_close(step.param_norms, want)
        assert_close({name: p.grad for name, p in model.named_parameters()}, plain, 1e-6)
    assert any("bmm" in str(graph) for graph in seen)


def test_inductors_caches_tell_variants_with_the_same_inputs_apart(large):
    def rectified(m, x):
        return m(x).relu().sum((1, 2))

    model, batch = nn.Linear(6, 3), floats()
    for losses in (squares, rectified, squares):
        torch.compiler.reset()
        assert_inside(model, batch, compiled := torch.compile(losses), losses)
        assert_close(per_example(model, batch, compiled), per_example(model, batch, losses))


def test_a_variant_marks_for_cuda_graphs_the_inputs_that_the_users_graph_marks():
    static = []

    class Noting(Backend):
        def forward(self, module, inputs):
            static.append(torch._guards.TracingContext.get().fw_metadata.static_input_indices)
            return super().forward(module, inputs)

    assert_inside(mlp(), floats(), torch.compile(squares, backend=Noting()))
    assert len(static[0]) == 6
    assert static[1] == [*static[0], 7]


def test_a_graph_that_is_retained_for_a_second_loss_adds_both_up():
    model, (x,) = mlp(), floats()
    want = norms_of(per_example(model, (x,), lambda m, x: m(x).square().sum((1, 2)) + m(x).sum((1, 2))))
    network = torch.compile(lambda x: model(x), backend=Backend())
    model.zero_grad()
    with capture(model, x) as step:
        out = network(x)
        step.backward(out.square().sum((1, 2)).mean(), retain_graph=True)
        step.backward(out.sum((1, 2)).mean())
    assert_close(step.param_norms, want)
