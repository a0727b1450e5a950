"""`capture` in real loops over batches: what it takes, follows and leaves alone."""

import dataclasses
import functools
import itertools
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from support.graphs import random_edges
from support.random_steps import Model
from support.replays import WIDTH, assert_padding_never_shows, molecules, replayed, training_step
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg
from torch_geometric.data import Data, HeteroData

import edgefuse as ef
from edgefuse.cuda_graphs.changing.capacities import MOST_CAPACITIES
from edgefuse.sampling import NeighborLoader

pytestmark = pytest.mark.filterwarnings("ignore:edgefuse.accelerate has fused nothing")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def model(*layers):
    return Model(layers or ["batch norm"], "mean pool").double()


def batches(device, count=10, num_graphs=None):
    return [molecules(seed, device, num_graphs) for seed in range(count)]


def vectors(device, *lengths):
    return [torch.randn(n, dtype=torch.float64).to(device) for n in lengths]


class Calling(torch.nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(modules)

    def forward(self, *args):
        return self.function(*args, *self.parts)


class TestArguments:
    def test_typed_graphs(self, device):
        kinds = [("a", "to", "b"), ("b", "to", "a"), ("a", "to", "a")]

        def batch(seed):
            data, sizes = HeteroData(), {"a": 20 + 3 * seed, "b": 11 + seed}
            for kind, size in sizes.items():
                data[kind].x = torch.randn(size, WIDTH)
            for k, kind in enumerate(kinds):
                ends = sizes[kind[0]], sizes[kind[2]]
                data[kind].edge_index = random_edges(*ends, 50 + seed * (k + 2) + 30 * k, seed)
            return data.to(device)

        def loss(data, conv):
            return sum(x.square().mean() for x in conv(data.x_dict, data.edge_index_dict).values())

        for conv in (
            pyg.HeteroConv({kind: pyg.SAGEConv(WIDTH, WIDTH) for kind in kinds}),
            pyg.HGTConv(WIDTH, WIDTH, (["a", "b"], kinds), heads=2),
        ):
            own = Calling(loss, ef.accelerate(conv))
            assert_padding_never_shows(own, list(map(batch, range(7))), device, tolerance=1e-4)

    def test_relations(self, device):
        conv = ef.accelerate(pyg.RGCNConv(WIDTH, WIDTH, 3))
        own = Calling(lambda b, conv: conv(b.x, b.edge_index, b.edge_type).square().mean(), conv)
        given = [molecules(seed, device, dtype=torch.float32) for seed in range(7)]
        assert_padding_never_shows(own, given, device, tolerance=1e-4)

    @pytest.mark.parametrize("kind", [pyg.SAGEConv, pyg.GATv2Conv])
    def test_our_loaders_batches_and_their_graphs(self, kind, device):
        def loss(batch, *convs):
            x = batch.x
            for conv, graph in zip(convs, batch.layer_graphs(), strict=True):
                x = conv((x, x[: graph.num_dst]), graph).tanh()
            return F.cross_entropy(x, batch.y[: batch.batch_size])

        edges = random_edges(900, 900, 9000, 0)
        data = Data(x=torch.randn(900, WIDTH), edge_index=edges, y=torch.randint(WIDTH, (900,)))
        loader = NeighborLoader(data.to(device), [4, 3], batch_size=16, shuffle=True, seed=0)
        own = Calling(loss, *(ef.accelerate(kind(WIDTH, WIDTH)) for _ in range(2)))
        given = list(itertools.islice(loader, 12))
        assert_padding_never_shows(own, given, device, tolerance=1e-4, most_runs=6)

    def test_graphs(self, device):
        step = replayed(lambda graph, x: ef.aggregate(graph, x, "mean"), device)
        for n in range(10, 18):
            graph = ef.Graph.from_edge_index(random_edges(n, n, 3 * n, n).to(device), n)
            x = torch.randn(n, 3, device=device)
            torch.testing.assert_close(step(graph, x), ef.aggregate(graph, x, "mean"))
        assert len(step.runner.padded.traces) == 1

    def test_a_count_that_is_zero_when_it_is_traced(self, device):
        def step(x, edge_index, seeds, others):
            own = x if len(x) == seeds else x[:seeds]
            graph = ef.Graph.from_edge_index(edge_index, (seeds + others, seeds))
            return ef.aggregate(graph, x) + own

        captured = replayed(step, device)
        for seeds, others in [(5, 2), (4, 4), (6, 3), (7, 0), (9, 0), (4, 2), (5, 1), (8, 3)]:
            edge_index = random_edges(seeds + others, seeds, 3 * seeds + 11, 0).to(device)
            given = torch.randn(seeds + others, 3, device=device), edge_index, seeds, others
            torch.testing.assert_close(captured(*given), step(*given))
        assert len(captured.runner.padded.traces) == 2

    def test_containers_numbers_and_edits(self, device):
        def step(given, *, offset):
            given["x"][0].mul_(2)
            return {"sum": given["x"][0].sum() + offset, "sizes": [len(given["x"][0]), offset / 2]}

        captured = replayed(step, device)
        for k, x in enumerate(vectors(device, 5, 9, 7, 8, 30, 3)):
            copy = x.clone()
            torch.testing.assert_close(
                captured({"x": [x]}, offset=k), step({"x": [copy]}, offset=k)
            )
            assert torch.equal(x, copy)
        assert len(captured.runner.padded.traces) == 1

    def test_an_argument_gets_its_gradient(self, device):
        step = replayed(lambda x: x.square().mean().backward(), device)
        for x in vectors(device, 5, 9, 7, 8, 30, 3):
            step(x.requires_grad_())
            torch.testing.assert_close(x.grad, 2 * x.detach() / len(x))

    def test_a_length_that_is_split_up(self, device):
        step = replayed(lambda x: x.view(-1, 7).sum(1), device)
        for x in vectors(device, 14, 35, 21, 28, 700, 49):
            torch.testing.assert_close(step(x), x.view(-1, 7).sum(1))
        assert len(step.runner.padded.traces) == 1

    def test_no_rows_or_one(self, device):
        step = replayed(lambda x: (x.sum(), x * 2), device)
        for x in vectors(device, 5, 9, 7, 8, 0, 1, 0, 1, 1, 0, 4):
            torch.testing.assert_close(step(x), (x.sum(), x * 2))

    @pytest.mark.gpu
    def test_a_batch_that_the_step_moves_to_the_gpu(self):
        def make_step(own, optimizer):
            return lambda batch: training_step(own, optimizer)(batch.to("cuda"))

        assert_padding_never_shows(model(), batches("cpu"), "cuda", make_step)


class TestHabits:
    def test_a_mask_of_training_nodes_on_a_fixed_graph(self, device):
        data = molecules(0, device)

        def make_step(own, optimizer):
            def step():
                optimizer.zero_grad()
                loss = F.cross_entropy(own(data)[1][mask], data.kind[mask])
                loss.backward()
                optimizer.step()
                return loss

            mask = data.is_known.clone()
            step.mask = mask
            steps.append(step)
            return step

        def loop(step, given, *_):
            for k in range(12):
                steps[-1].mask[k] = k > 5  # a mask that is edited in place is followed
                yield step()

        steps = []
        own = ef.accelerate(model("gcn"))
        assert_padding_never_shows(
            own, [], device, make_step, lambda *a: list(loop(*a)), most_runs=5
        )

    def test_clipping_a_scheduler_and_a_last_short_batch(self, device):
        def make_step(own, optimizer):
            def step(batch):
                optimizer.zero_grad()
                own(batch)[0].backward()
                norm = torch.nn.utils.clip_grad_norm_(own.parameters(), 0.1)
                optimizer.step()
                return norm

            return step

        def loop(step, given, _, optimizer):
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)  # exact in fp32
            optimizer.param_groups[0]["lr"] = 0.25
            for _ in range(4):
                for batch in given:
                    yield step(*batch)
                    scheduler.step() if batch is given[2] else None

        own = Model(["batch norm"], "mean pool")
        given = [molecules(k, device, n, torch.float32) for k, n in enumerate([6, 6, 6, 6, 6, 3])]
        looped = lambda *a: list(loop(*a))  # noqa: E731
        assert_padding_never_shows(own, given, device, make_step, looped, 6, tolerance=1e-4)

    @pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
    def test_fp64_keeps_its_precision_under_a_schedule(self, name, device, monkeypatch):
        def loop(step, given, _, optimizer):
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [(step(*batch), scheduler.step())[0] for batch in given]

        kind = getattr(torch.optim, name)
        if name != "SGD":
            allowed = "_get_capturable_supported_devices"
            monkeypatch.setattr(
                sys.modules[kind.__mro__[-3].__module__], allowed, lambda **_: [device]
            )
        make = functools.partial(kind, lr=0.01, foreach=True)
        assert_padding_never_shows(
            model("linear"),
            batches(device),
            device,
            loop=loop,
            tolerance=1e-12,
            make_optimizer=make,
        )

    def test_accumulation_with_the_optimizer_outside(self, device):
        def loop(step, given, _, optimizer):
            for k, batch in enumerate(given):
                step(*batch)
                if k % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad()
            return []

        def make_step(own, _):
            return lambda batch: (own(batch)[0] / 3).backward()

        assert_padding_never_shows(model(), batches(device, 22), device, make_step, loop, 9)

    @pytest.mark.parametrize("as_flag", [False, True])
    def test_accumulation_with_the_optimizer_inside(self, as_flag, device):
        def make_step(own, optimizer):
            def step(batch, when):
                own(batch)[0].backward()
                if when if as_flag else when % 4 == 3:
                    optimizer.step()
                    optimizer.zero_grad()

            return step

        given = [(b, k % 4 == 3 if as_flag else k) for k, b in enumerate(batches(device, 34))]
        assert_padding_never_shows(model(), given, device, make_step, most_runs=14)

    def test_accumulation_by_a_counter_of_its_own(self, device):
        def make_step(own, optimizer):
            calls = nodes = 0

            def step(batch):
                nonlocal calls, nodes
                calls, nodes = calls + 1, nodes + len(batch.x)
                (own(batch)[0] / (10 + calls)).backward()
                if calls % 3 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                return calls, nodes

            return step

        assert_padding_never_shows(model(), batches(device, 30), device, make_step, most_runs=13)

    def test_a_counter_that_nothing_reads_needs_one_trace(self, device):
        runs = 0

        def step(x):
            nonlocal runs
            runs += 1
            return x.sum()

        list(map(replayed(step, device), vectors(device, *range(5, 15))))
        assert runs == 4

    def test_another_threads_counter_is_left_alone(self, device):
        state, done = {"seen": 0}, threading.Event()

        def count():
            while not done.is_set():
                kinds.add(type(state["seen"]))
                state["seen"] += 1

        def step(x):
            time.sleep(0.01)
            return x.sum() * ("seen" in state)

        kinds, thread = set(), threading.Thread(target=count)
        thread.start()
        try:
            list(map(replayed(step, device), vectors(device, *range(5, 10))))
        finally:
            done.set()
            thread.join()
        assert kinds == {int}

    def test_training_and_evaluation_in_turn(self, device):
        def make_step(own, optimizer):
            train = training_step(own, optimizer)
            return lambda batch: train(batch) if own.training else own(batch)[1].argmax(1)

        def loop(step, given, own, _):
            return [own.train(k % 4 < 2) and step(*batch) for k, batch in enumerate(given)]

        assert_padding_never_shows(model(), batches(device, 20), device, make_step, loop, 8)

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_inference(self, mode, device):
        own = ef.accelerate(model("gen", "batch norm")).to(device).eval()
        step = replayed(own, device)
        with mode():
            for batch in batches(device):
                torch.testing.assert_close(step(batch), own(batch))
        assert len(step.runner.padded.traces) == 1

    def test_autocast(self, device):
        own = ef.accelerate(Model(["gine", "batch norm"], "mean pool"))

        def make_step(own, optimizer):
            return training_step(torch.autocast(device, torch.bfloat16)(own), optimizer)

        given = [molecules(seed, device, dtype=torch.float32) for seed in range(7)]
        tolerance = 8 * torch.finfo(torch.bfloat16).eps
        assert_padding_never_shows(own, given, device, make_step, tolerance=tolerance)

    def test_an_attribute_that_the_step_sets(self, device):
        holder = torch.nn.Module()

        def step(x):
            holder.doubled = 2 * x
            holder.total = holder.total + len(x)

        holder.total = torch.zeros((), device=device)
        captured, totals = replayed(step, device), []
        for x in vectors(device, 5, 9, 7, 8, 30, 3):
            captured(x)
            totals.append(holder.total)
            assert torch.equal(holder.doubled, 2 * x)
        assert torch.stack(totals).tolist() == [5, 14, 21, 29, 59, 62]
        assert len(captured.runner.padded.traces) == 1

    @pytest.mark.gpu
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_around_a_compiled_model(self, dtype):
        def make_step(own, optimizer):
            torch.compiler.reset()
            compiled = torch.compile(own, dynamic=True) if made else own
            made.append(None)
            return training_step(compiled, optimizer)

        made, own = [], ef.accelerate(Model(["gine", "batch norm", "gen"], "mean pool").to(dtype))
        given = [molecules(k, "cuda", n, dtype) for k, n in enumerate([4, 6, 3, 5, 4, 90, 2, 5])]
        tolerance = 1e-4 if dtype == torch.float32 else 1e-9
        runner = assert_padding_never_shows(own, given, "cuda", make_step, tolerance=tolerance)
        assert len(runner.padded.traces[0].program._compiled) == 1


@dataclasses.dataclass
class Result:
    loss: torch.Tensor


def _anneals(x, state={"rate": 1.0}):  # noqa: B006
    state["rate"] *= 0.5
    return x.sum()


UNSAFE = {
    "could give another result on padded": lambda x: x.median(),
    "`argmax` at": lambda x: torch.stack([x, x + 1]).argmax(),
    "needs a size that changes as a plain number": lambda x: sum(x[k] for k in range(len(x))),
    "waits for a result of the step": lambda x: x.sum().item(),
    "generator that the step sets": lambda x: torch.autograd.grad(
        checkpoint(lambda y: F.dropout(y).square(), x.requires_grad_(), use_reentrant=False).sum(),
        x,
    )[0].isfinite(),
    "keeps a result in": _anneals,
    "returns a Result": lambda x: Result(x.sum()),
}


class TestWhatIsNotReplayed:
    @pytest.mark.parametrize("cause", UNSAFE)
    def test_it_runs_as_it_is_with_one_warning(self, cause, device):
        step, given = replayed(UNSAFE[cause], device), vectors(device, *range(5, 15))
        with pytest.warns(RuntimeWarning, match=cause) as caught:
            found = list(map(step, given))
        assert len(caught) == 1
        assert "test_changing_sizes.py:" in str(caught[0].message) or "s a " in cause[:10]
        for got, x in zip(found, given, strict=True):
            assert torch.equal(
                *(torch.as_tensor(getattr(y, "loss", y)) for y in (got, UNSAFE[cause](x)))
            )

    def test_a_list_that_it_appends_to_misses_nothing(self, device):
        sums = []
        step, given = (
            replayed(lambda x: sums.append(x.sum()), device),
            vectors(device, *range(5, 15)),
        )
        with pytest.warns(RuntimeWarning, match="keeps a result in a list"):
            list(map(step, given))
        assert torch.equal(torch.stack(sums), torch.stack([x.sum() for x in given]))

    def test_a_field_that_is_no_tensor(self, device):
        step = replayed(lambda batch: batch.x.sum() * len(batch.name[0]), device)
        given = [molecules(seed, device) for seed in (1, 2, 3, 4, 500)]
        with pytest.warns(RuntimeWarning, match="reads a field of a batch that changes"):
            found = list(map(step, given))
        assert found[-1] == given[-1].x.sum() * len("molecule 500")

    def test_a_branch_on_a_size_is_followed(self, device):
        def step(x):
            return x.sum() if len(x) < 50 else x.mean()

        captured = replayed(step, device)
        for x in vectors(device, 5, 9, 7, 8, 60, 49, 50, 70, 10, 80):
            torch.testing.assert_close(captured(x), step(x))
        assert len(captured.runner.padded.traces) == 2

    @pytest.mark.parametrize("is_accelerated", [False, True])
    @pytest.mark.parametrize("bad", [-1, 0, 10**6])
    def test_a_bad_id_is_an_error_that_changes_nothing(self, bad, is_accelerated, device):
        own = Model(["batch norm", "sage"], "mean pool").to(device)
        own = ef.accelerate(own) if is_accelerated else own
        step = replayed(training_step(own, torch.optim.SGD(own.parameters(), 0.1)), device)
        *good, spoilt, last = (molecules(k, device, dtype=torch.float32) for k in range(7))
        list(map(step, good))
        before = {name: each.clone() for name, each in own.state_dict().items()}
        spoilt.edge_index[0, 1] = bad or spoilt.num_nodes  # the first row of padding
        with pytest.raises(
            IndexError, match=rf"outside the allowed range \[0, {spoilt.num_nodes - 1}\]"
        ):
            step(spoilt)
        torch.testing.assert_close(own.state_dict(), before, atol=0, rtol=0)
        assert step(last)[0].isfinite()

    def test_a_bad_id_that_the_step_draws(self, device):
        step = replayed(
            lambda x, ids: x[ids[torch.randperm(len(ids), device=device)]].sum(), device
        )
        for n in range(5, 11):
            assert step(torch.ones(2 * n, device=device), torch.arange(n, device=device)) == n
        with pytest.raises(IndexError, match=r"range \[0, 4\]"):
            step(torch.ones(5, device=device), torch.arange(8, device=device))


def test_recordings_are_few_however_the_sizes_vary(device):
    step = replayed(torch.sum, device)
    lengths = (10 ** (2 + 3 * torch.rand(300))).long().tolist()
    for length in lengths:
        assert step(torch.ones(length, device=device)) == length
    assert 3 < len(step.runner.padded.recordings) <= MOST_CAPACITIES
    assert len(step.runner.padded.traces) == 1
