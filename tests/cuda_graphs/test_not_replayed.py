"""Steps over batches that `capture` must run as they are, trace again or refuse."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support.random_steps import Model
from support.replays import molecules, replayed, training_step, vectors
from torch.utils.checkpoint import checkpoint

import edgefuse as ef

pytestmark = [
    pytest.mark.usefixtures("seeded"),
    pytest.mark.filterwarnings("ignore:edgefuse.accelerate has fused nothing"),
]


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


@pytest.mark.parametrize("cause", UNSAFE)
def test_it_runs_as_it_is_with_one_warning(cause, device):
    step, given = replayed(UNSAFE[cause], device), vectors(device, *range(5, 15))
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        found = list(map(step, given))
    assert len(caught) == 1
    assert "test_not_replayed.py:" in str(caught[0].message) or "s a " in cause[:10]
    for got, x in zip(found, given, strict=True):
        assert torch.equal(
            *(torch.as_tensor(getattr(y, "loss", y)) for y in (got, UNSAFE[cause](x)))
        )


def test_a_list_that_it_appends_to_misses_nothing(device):
    sums = []
    step, given = (replayed(lambda x: sums.append(x.sum()), device), vectors(device, *range(5, 15)))
    with pytest.warns(RuntimeWarning, match="keeps a result in a list"):
        list(map(step, given))
    assert torch.equal(torch.stack(sums), torch.stack([x.sum() for x in given]))


def test_a_field_that_is_no_tensor(device):
    step = replayed(lambda batch: batch.x.sum() * len(batch.name[0]), device)
    given = [molecules(seed, device) for seed in (1, 2, 3, 4, 500)]
    with pytest.warns(RuntimeWarning, match="reads a field of a batch that changes"):
        found = list(map(step, given))
    assert found[-1] == given[-1].x.sum() * len("molecule 500")


def test_a_branch_on_a_size_is_followed(device):
    def step(x):
        return x.sum() if len(x) < 50 else x.mean()

    captured = replayed(step, device)
    for x in vectors(device, 5, 9, 7, 8, 60, 49, 50, 70, 10, 80):
        torch.testing.assert_close(captured(x), step(x))
    assert len(captured.runner.padded.traces) == 2


@pytest.mark.parametrize("is_accelerated", [False, True])
@pytest.mark.parametrize("bad", [-1, 0, 10**6])
def test_a_bad_id_is_an_error_that_changes_nothing(bad, is_accelerated, device):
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


def test_a_bad_id_that_the_step_draws(device):
    step = replayed(lambda x, ids: x[ids[torch.randperm(len(ids), device=device)]].sum(), device)
    for n in range(5, 11):
        assert step(torch.ones(2 * n, device=device), torch.arange(n, device=device)) == n
    with pytest.raises(IndexError, match=r"range \[0, 4\]"):
        step(torch.ones(5, device=device), torch.arange(8, device=device))
