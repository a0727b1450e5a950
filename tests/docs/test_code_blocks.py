"""Runs the Python blocks of each page in order, as a reader would, on tiny inputs.

A block for `torchrun` runs as the only rank, and `torch.compile` traces without generating code.
On the CPU, "cuda" is read as "cpu", and only a backend that cannot run there ends a block early.
"""

import doctest
import functools
import os
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch_geometric.data import Data
from torch_geometric.nn import SAGEConv

import edgefuse as ef
from edgefuse.backends import BackendError
from edgefuse.harness.cli import train

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?ms)^```python\n(.*?)^```")
GPU_BACKEND = re.compile(r'use_backend\("(cusparse|fusegnn|triton_block_sparse)"')
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
NODES, WIDTH = 24, 8


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.ModuleList(SAGEConv(WIDTH, WIDTH) for _ in range(3))

    def layer(self, index, x, edge_index):
        return self.convs[index](x, edge_index).relu()

    def forward(self, x, edge_index):
        for index in range(len(self.convs)):
            x = self.layer(index, x, edge_index)
        return x


def assumed_names(device):
    """What the guides leave to the reader's own program."""
    torch.manual_seed(0)
    x, y = torch.randn(NODES, WIDTH), torch.randint(WIDTH, (NODES,))
    edge_index, ids = torch.randint(NODES, (2, 4 * NODES)), torch.arange(NODES)
    data = Data(x, edge_index, y=y, train_mask=ids < NODES // 2)
    model = ef.accelerate(Net()).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    tensors = dict(zip(("query", "key", "value"), torch.randn(3, NODES, 2, WIDTH), strict=True))
    tensors |= {"x": x, "y": y, "edge_index": edge_index, "train_ids": ids[data.train_mask]}
    return {
        **{name: tensor.to(device) for name, tensor in tensors.items()},
        **{"ef": ef, "os": os, "torch": torch, "dist": dist, "F": torch.nn.functional},
        **{"Net": Net, "model": model, "convs": model.convs, "data": data, "n": NODES},
        "graph": ef.Graph.from_edge_index(edge_index.to(device), NODES),
        "batches": [data.subgraph(ids[:count]) for count in (20, 24, 22)],
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 50),
        "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
    }


def write_tables(folder):
    folder.mkdir(exist_ok=True)
    ids = pd.Series(range(NODES))
    edges = {"source": ids, "target": (ids + 1) % NODES}
    nodes = {"id": ids, "age": 20 + ids, "region": (ids % 3).map("abc".__getitem__)}
    pd.DataFrame(edges).to_csv(folder / "edges.csv", index=False)
    pd.DataFrame(nodes | {"fraud": ids % 2}).to_csv(folder / "nodes.csv", index=False)


def train_as_shown(text):
    """The run that the page predicts with, from the page's own YAML files."""
    for name, config in re.findall(r"(?ms)^```yaml\n# (\w+)\.yaml.*?\n(.*?)^```", text):
        write_tables(Path(name))
        Path(f"{name}.yaml").write_text(config)
    Path("short.yaml").write_text("training: {epochs: 2}")
    flags = re.search(r"(?m)^gnn-train (.*)", text)[1].split()
    assert not train.main([*flags, "--config", "short.yaml"])
    return ef.data.read_graph("april/edges.csv", features="april/nodes.csv")


@pytest.fixture
def one_rank(monkeypatch, device):
    join = functools.partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", join)
    monkeypatch.setenv("LOCAL_RANK", "0")
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def run(code, names, page, line):
    if not code.startswith(">>>"):
        return exec(compile("\n" * line + code, page, "exec"), names)
    example = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), line)
    assert not doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example).failed


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_python_blocks_run(page, device, one_rank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    write_tables(tmp_path)
    text = page.read_text()
    names = {} if page.name == "api.md" else assumed_names(device)
    if page.name == "predicting.md":
        names["data"] = train_as_shown(text)
    if device == "cpu":
        text = text.replace('"cuda"', '"cpu"').replace('"nccl"', '"gloo"')

    cut_short = []
    for block in BLOCK.finditer(text):
        code, line = block[1], text.count("\n", 0, block.start(1))
        try:
            run(code, names, page, line)
        except BackendError as error:
            if device == "cuda" or not GPU_BACKEND.search(code):
                raise
            cut_short.append(f"line {line}: {error}")
    if cut_short:
        pytest.skip(f"the rest ran, but not {'; '.join(cut_short)}")
