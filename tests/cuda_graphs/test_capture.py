"""`capture` must train exactly as the eager step does, or say why it cannot."""

import copy
import inspect

import pytest
import torch
from support.graphs import random_edges
from support.processes import start_python
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

import edgefuse as ef
from edgefuse.cuda_graphs import CaptureError
from edgefuse.graph import cached_graph

NODES = 60


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(8, 16), torch.nn.Linear(16, 1)

    def forward(self, x, edge_index):
        graph = cached_graph(edge_index, NODES, NODES).with_self_loops()
        h = self.first(x).view(NODES, 2, 8)
        h = ef.dot_attention(graph, h, h, h, dropout=0.3).flatten(1)
        return self.last(ef.aggregate(graph, torch.nn.functional.dropout(h, 0.2), "mean"))


def edges(seed, device="cuda"):
    return random_edges(NODES, NODES, 500, seed, skew=3).to(device)


def train(
    wrap, device, make_optimizer, make_scheduler=None, *, graph="fixed", amp=False, between=None
):
    """Returns the losses, the weights, and how often the step's Python code ran."""
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = make_optimizer(model.parameters())
    scheduler = make_scheduler(optimizer) if make_scheduler else None
    closed_over, python_runs, losses = edges(0, device), [], []

    def step(x, edge_index=None):
        python_runs.append(1)
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=amp):
            out = model(x, closed_over if edge_index is None else edge_index)
        loss = (out.float() - x[:, :1]).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return {"loss": loss.detach()}

    step = wrap(step, optimizer=optimizer)
    for i in range(16):
        if graph == "edited" and i in (7, 11):
            closed_over.copy_(edges(i, device))
        x = torch.randn(NODES, 8, device=device)
        losses.append(step(x, edge_index=edges(i, device) if graph == "argument" else None)["loss"])
        if scheduler:
            scheduler.step()
        if between:
            between(i, optimizer)
    return torch.stack(losses), model.state_dict(), len(python_runs)


def assert_trains_alike(device, *args, python_runs=4, tolerance=1e-4, **options):
    *expected, _ = train(lambda step, optimizer: step, device, *args, **options)
    *got, runs = train(ef.capture, device, *args, **options)
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)
    assert runs == (python_runs if device == "cuda" else 16)


def adam(parameters):
    return Adam(parameters, 0.01)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        adam,
        lambda parameters: AdamW(parameters, 0.01, foreach=True),
        lambda parameters: SGD(parameters, 0.1, momentum=0.9),
        lambda parameters: RMSprop(parameters, 0.01),
    ],
    ids=["adam", "adamw", "sgd", "rmsprop"],
)
def test_follows_the_eager_run_under_a_schedule(make_optimizer, device):
    assert_trains_alike(device, make_optimizer, lambda each: lr_scheduler.ExponentialLR(each, 0.8))


@pytest.mark.gpu
class TestOnAGpu:
    def test_autocast(self):
        assert_trains_alike("cuda", adam, amp=True, tolerance=torch.finfo(torch.bfloat16).eps)

    def test_a_new_edge_index_at_every_call(self):
        assert_trains_alike("cuda", adam, graph="argument")

    def test_an_edge_index_edited_in_place(self):
        assert_trains_alike("cuda", adam, graph="edited", python_runs=5)

    def test_an_optimizer_state_loaded_midway(self):
        def reload(i, optimizer):
            if i == 8:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
                assert optimizer.param_groups[0]["lr"] == 0.01
                assert not optimizer.param_groups[0]["capturable"]

        assert_trains_alike("cuda", adam, between=reload, python_runs=6)

    def test_a_schedule_of_the_momentum_runs_eagerly_and_says_so(self):
        with pytest.warns(RuntimeWarning, match="cycle_momentum=False"):
            assert_trains_alike(
                "cuda", adam, lambda each: lr_scheduler.OneCycleLR(each, 0.01, 20), python_runs=16
            )

    def test_each_replay_draws_a_new_mask(self):
        model, x, edge_index = Model().cuda(), torch.randn(NODES, 8, device="cuda"), edges(0)
        graph, h = cached_graph(edge_index, NODES, NODES), model.first(x).detach().view(NODES, 2, 8)
        step = ef.capture(lambda: ef.dot_attention(graph, h, h, h, dropout=0.5), warmup=1)
        assert len({step().sum().item() for _ in range(5)}) == 5

    def test_arguments(self):
        def step(x, factor=2):
            return x.add_(1) * factor

        captured, x = ef.capture(step, warmup=1), torch.zeros(3, device="cuda")
        assert inspect.signature(captured) == inspect.signature(step)
        assert [captured(x, 2)[0].item() for _ in range(4)] == [2, 4, 6, 8]
        assert captured(torch.zeros(4, device="cuda"), 2).tolist() == [2] * 4
        assert captured(x, 3).tolist() == [15] * 3

    @pytest.mark.parametrize("fault", ["item", "scheduler", "host_random", "adagrad"])
    def test_the_cause_is_named_and_training_can_go_on(self, fault, monkeypatch):
        monkeypatch.setattr("threading.active_count", lambda: 1)  # earlier tests may leave some
        weight = torch.ones(4, device="cuda", requires_grad=True)
        optimizer = (torch.optim.Adagrad if fault == "adagrad" else Adam)([weight], 0.1)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)

        def step():
            optimizer.zero_grad()
            loss = weight.sum()
            (loss * float(torch.rand(())) if fault == "host_random" else loss).backward()
            optimizer.step()
            if fault == "scheduler":
                scheduler.step()
            return loss.item() if fault == "item" else loss.detach()

        captured = ef.capture(step, warmup=1)  # the optimizer is found without being named
        captured()
        cause = {
            "item": r"loss.item\(\).* waits for the GPU",
            "scheduler": "step the scheduler outside",
            "host_random": "random numbers on the CPU",
            "adagrad": "Adagrad keeps 'step' on the host",
        }[fault]
        with pytest.raises(CaptureError, match=cause):
            captured()
        before = weight.sum().item()
        step()
        assert weight.sum().item() < before
        assert torch.rand(2, device="cuda").isfinite().all()

    def test_a_bad_id_in_an_argument_is_an_error(self):
        x = torch.ones(3, device="cuda")
        step = ef.capture(lambda ids: ef.aggregate(ef.Graph.from_edge_index(ids, 3), x), warmup=1)
        good, bad = (torch.tensor([[0, last], [1, 1]], device="cuda") for last in (2, 3))
        assert step(good).tolist() == step(good).tolist() == [0, 2, 0]
        with pytest.raises(ValueError, match=r"holds 3, outside the allowed range \[0, 2\]"):
            step(bad)
        assert step(good).tolist() == [0, 2, 0]

    def test_a_bad_id_that_a_replay_computes_is_reported(self):
        process = start_python("""
            import torch, edgefuse as ef
            x = torch.ones(3, device="cuda")
            total = lambda ids: ef.aggregate(ef.Graph.from_edge_index(ids + 0, 3), x)
            step = ef.capture(total, warmup=1)
            for last in (1, 2, 3):
                print(step(torch.tensor([[0, last], [1, 1]], device="cuda")).tolist(), flush=True)
        """)
        stdout, stderr = process.communicate(timeout=300)
        assert stdout.startswith("[0.0, 2.0, 0.0]\n" * 2)
        assert process.returncode != 0
        assert "edge_index holds a value, outside the allowed range [0, 2]" in stdout + stderr


def test_a_warmup_is_required():
    with pytest.raises(ValueError, match="warmup is 0"):
        ef.capture(lambda: None, warmup=0)
    with pytest.raises(TypeError, match="must be a function, not Tensor"):
        ef.capture(torch.zeros(()))
