"""The kernels are tried on any processor, whether or not it would choose them."""

import pytest
import torch
from torch.nn import functional

from tests.trials.training.support import parts, run
from trials.records import Started
from trials.training.cpu import kernels, private_onednn


@pytest.fixture
def onednn_calls(monkeypatch):
    if not private_onednn.has_linear():
        pytest.skip("this build of torch has no oneDNN")
    linear, calls = private_onednn.linear, []
    monkeypatch.setattr(private_onednn, "linear", lambda *args: calls.append(1) or linear(*args))
    return calls


def layer_results(tokens, inputs, outputs, has_bias, dtype=torch.float32):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(inputs, outputs, has_bias).to(dtype), torch.randn(tokens, inputs).to(dtype)
    result = layer(rows.requires_grad_())
    result.square().sum().backward()
    return [result.detach(), rows.grad, *(each.grad for each in layer.parameters())]


@pytest.mark.parametrize(
    ("shape", "products"),
    [
        ((320, 128, 128, True), 3),
        ((320, 64, 512, True), 3),
        ((320, 512, 64, False), 3),
        ((301, 128, 128, True), 2),
        ((1001, 300, 500, True), 3),
    ],
)
def test_a_linear_layer_and_its_gradients_keep_full_precision(onednn_calls, shape, products):
    with kernels.using(kernels.PRODUCTS):
        found = layer_results(*shape)
    assert len(onednn_calls) == products
    for ours, exact in zip(found, layer_results(*shape, torch.float64), strict=True):
        assert ours.is_contiguous()
        assert (ours - exact).norm() < exact.norm() * 1e-6
    layer_results(*shape)
    assert len(onednn_calls) == products  # The stock kernels are back.


def test_other_products_are_left_to_the_stock_kernels(onednn_calls):
    square = torch.randn(256, 256)

    def products():
        return [
            square[:8] @ square,
            square[:, :255].contiguous() @ square[:255],
            square.bfloat16() @ square.bfloat16(),
            square[:, ::2] @ square[::2],
            torch.addmm(square, square, square),
            torch.addmm(square[0], square, square, beta=0.5, alpha=2),
        ]

    with kernels.using(kernels.PRODUCTS):
        found = products()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            square @ square[1:]
    assert all(map(torch.equal, found, products()))
    assert not onednn_calls


def test_dropout_keeps_its_rate_and_follows_the_state_of_torchs_generator():
    ones = torch.ones(301, 999)
    torch.manual_seed(0)
    state, stock = torch.get_rng_state(), functional.dropout(ones, 0.1)
    with kernels.using(kernels.MASKS):
        torch.set_rng_state(state)
        first, second = functional.dropout(ones, 0.1), functional.dropout(ones, 0.1)
        torch.set_rng_state(state)
        assert torch.equal(functional.dropout(ones, 0.1), first)
    assert not torch.equal(first, stock)
    assert torch.equal(first.unique(), stock.unique())
    dropped = (first == 0).flatten()
    assert [float(part.float().mean()) for part in dropped.chunk(5)] == pytest.approx([0.1] * 5, abs=0.005)
    for other in ((second == 0).flatten(), dropped.roll(1), dropped.roll(2**16)):
        assert float((dropped & other).float().mean()) == pytest.approx(0.01, abs=0.001)


def test_a_mask_with_a_generator_of_its_own_is_drawn_from_that():
    def draw():
        return torch.empty(2**15).bernoulli_(0.3, generator=torch.Generator().manual_seed(1))

    with kernels.using(kernels.MASKS):
        ours = draw()
    assert torch.equal(ours, draw())


@pytest.mark.parametrize(("name", "is_replaced"), [("AMD EPYC 9B45", True), ("Intel Xeon 8481C", False)])
def test_only_amds_processors_get_other_kernels(monkeypatch, name, is_replaced):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    assert bool(kernels.faster_kernels()) == is_replaced


def test_only_built_in_tasks_get_other_kernels_and_the_record_says_so(monkeypatch, classifier, trial):
    monkeypatch.setattr(kernels, "faster_kernels", lambda: kernels.MASKS)
    built_in, script = run(classifier()), trial(lambda _: parts())
    assert [each.of(Started)[0].facts["cpu_kernels"] for each in (built_in, script)] == [
        *kernels.MASKS,
        "stock",
    ]
    assert kernels.kernels_for(script.spec) == {}
