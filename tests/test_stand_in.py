"""What the other GPU tests rely on. A real card must pass these too."""

import pytest
import torch

pytestmark = pytest.mark.gpu


def test_a_tensor_keeps_its_device_through_views_modules_and_gradients():
    layer = torch.nn.Linear(2, 2).to("cuda")
    output = layer(torch.ones(3, 2, device="cuda")[1:].double().float())
    output.sum().backward()
    assert output.is_cuda and layer.weight.grad.device == torch.device("cuda", 0)
    assert layer.cpu().weight.is_cpu and layer.bias.grad.numpy().tolist() == [2, 2]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there, here: there + here,
        lambda there, here: torch.cat([here, there]),
        lambda there, here: here[there.long()],
        lambda there, here: there.numpy(),
        lambda there, here: there.bernoulli_(0.5, generator=torch.Generator()),
    ],
)
def test_mixed_devices_are_refused(mistake):
    with pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(2, device="cuda"), torch.ones(2))


@pytest.mark.parametrize(
    "wait",
    [
        lambda there: there.sum().item(),
        lambda there: there.cpu(),
        lambda there: there[there > 0],
        lambda there: torch.tensor([1.0], device="cuda"),
    ],
)
def test_waiting_for_the_host_is_noticed(wait):
    there = torch.ones(2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchroni"):
            wait(there)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_graph_reads_its_tensors_anew_and_its_numbers_never_again():
    given, factor, graph = torch.ones(2, device="cuda"), 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = (given * factor).sum()
    given.fill_(factor := 5)
    graph.replay()
    assert found.item() == 20
