"""The scripts behind docs/performance.md. Times here are made up, or only have to exist."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "benchmarks"
H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def save(part, tmp_path):
    store = part("reporting.store")

    def add(cell, ms=None, hardware=H100, **fields):
        machine = store.Machine(hardware, "PyTorch 0")
        store.Store(tmp_path).add(machine, cell, store.Result(ms, **fields))

    return add


@pytest.mark.parametrize("name", ["arxiv-sized", "roads-sized", "dense-blocks"])
def test_generated_graphs_are_symmetric_sorted_and_repeatable(part, name):
    edges, num_nodes = part("generated").generate(name, "cpu", shrink=100)
    cells, mirrored = edges[1] * num_nodes + edges[0], edges[0] * num_nodes + edges[1]
    assert 0 <= edges.min() <= edges.max() < num_nodes
    assert (cells.diff() > 0).all()
    assert torch.equal(cells, mirrored.sort().values)
    assert torch.equal(edges, part("generated").generate(name, "cpu", shrink=100)[0])


def test_a_lattice_links_only_neighbours(part):
    edges, _ = part("generated").lattice(9, torch.Generator(), kept=1)
    assert edges.size(1) == 24
    assert edges[0, edges[1] == 2].tolist() == [1, 5]


def test_the_fastest_peer_may_be_recorded_and_is_then_marked(part, save, tmp_path):
    cells, peers = part("reporting.cells"), part("reporting.peers")
    case = cells.standard("ogbl-ddi", "sum", "fp32")  # cuSPARSE's recorded time is 0.2291

    def lead():
        return str(peers.lead(part("reporting.store").Store(tmp_path).results(), case))

    save(case, 0.1)
    save(case.by("cusparse"), 0.3)
    save(case.by("pyg"), failure="out of memory")
    assert lead() == "2.29×†"
    save(case.by("cusparse"), 0.05)
    assert lead() == "**0.50×**"
    save(case, 0.1, hardware="Another card")
    assert lead() == ""


def test_the_page_changes_only_between_markers(part, save, documents, tmp_path):
    cells, page = part("reporting.cells"), part("reporting.page")
    before = [path.read_text() for path in documents]
    page.rewrite(tmp_path, tmp_path)
    assert [path.read_text() for path in documents] == before

    for cell in dict.fromkeys(cell for each in cells.SECTIONS.values() for cell in each):
        save(cell, {"plain": 0.004, "optimized": 0.002, "floor": 0.001}.get(cell.system, 0.008))
    save(cells.preparing("github").by("plain"), 1)
    save(cells.preparing("github"), 1.1001)
    part("reporting.store").Store(tmp_path).drop_replaced_rows()
    page.rewrite(tmp_path, tmp_path)
    _, performance, _, cases = after = [path.read_text() for path in documents]

    def outside(text):
        return re.sub(r"<!-- begin .*?<!-- end ", "", text, flags=re.DOTALL)

    assert list(map(outside, after)) == list(map(outside, before))
    assert set(page.blocks(tmp_path)) == set(page.CELL_BLOCKS)
    assert "| gt | bf16 | cuDNN | 2.00× | 4.00× | 4.00× `cit-HepPh` | 2.00× |" in performance
    assert "| `github` | 1.00 | 1.10 | 51 |" in cases
    assert "| 1,579† |" in cases  # turbo-gnn's dot attention on github
    assert "| `github` | sum | 47 | bf16 | 4.00 | 2.00 | 8.00 |" in cases
    assert "for another random draw" in cases


def test_compiled_pyg_stands_beside_the_lead(part, save, tmp_path):
    cells = part("reporting.cells")
    for graph in cells.REAL_GRAPHS:
        for precision in cells.PRECISIONS:
            save(cells.standard(graph, "gat", precision), 0.01)
    for graph in cells.SHAPE_GRAPHS:
        save(cells.standard(graph, "gat", "fp32").by(cells.COMPILED), 0.03)
        save(cells.standard(graph, "gat", "bf16").by(cells.COMPILED), failure="crashed")
    summary = part("reporting.page").blocks(tmp_path)["summary"]
    assert re.search(r"gat \| fp32 .* \| 3.00× \|\n.* \| \(crashed\) \|", summary)


def test_every_block_has_its_markers(part):
    page = part("reporting.page")
    text = "".join((ROOT / name).read_text() for name in page.DOCUMENTS)
    of_steps = (f"{device}-{name}" for device in ("gpu", "cpu") for name in page.STEP_BLOCKS)
    names = [*page.CELL_BLOCKS, *page.CPU_SECTIONS, *of_steps]
    for word in ("begin", "end"):
        assert sorted(re.findall(f"<!-- {word} (.*?) -->", text)) == sorted(names)


def test_the_documents_show_the_saved_results(part, documents, tmp_path):
    before = [path.read_text() for path in documents]
    part("reporting.page").rewrite(tmp_path, SCRIPTS / "results")
    assert [path.read_text() for path in documents] == before, "run make performance SECTIONS=page"


def test_real_graphs_that_are_missing_are_left_out_unless_named(part, tmp_path, monkeypatch):
    report = part("report")

    def graphs(*flags):
        monkeypatch.setattr(sys, "argv", ["report.py", "--data", str(tmp_path), *flags])
        return {cell.graph for cell in report.chosen_cells(report.parse_args(), ["graphs"])}

    assert graphs() == set(part("reporting.cells").GENERATED_GRAPHS)
    with pytest.raises(SystemExit, match="file for github"):
        graphs("--graphs", "github")


def test_a_mean_needs_every_graph(part, save, tmp_path):
    cells = part("reporting.cells")
    for graph in cells.REAL_GRAPHS[1:]:
        save(cells.standard(graph, "gt", "fp32"), 1)
    assert "summary" not in part("reporting.page").blocks(tmp_path)
    save(cells.standard(cells.REAL_GRAPHS[0], "gt", "fp32"), 1)
    assert "| gt | fp32 | turbo-gnn |" in part("reporting.page").blocks(tmp_path)["summary"]


def test_saved_results_survive_a_spreadsheet_and_name_a_damaged_line(part, save, tmp_path):
    store, case = part("reporting.store"), part("reporting.cells").standard("mdual", "sum", "bf16")
    save(case, 2.5, mib=7)
    saved = store.Store(tmp_path)
    saved.path.write_bytes(b"\xef\xbb\xbf" + saved.path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert saved.results()[case] == store.Result(2.5, 7)
    saved.path.write_bytes(saved.path.read_bytes() + b"1,cut short\n")
    with pytest.raises(SystemExit, match=r"cells\.csv, line 5"):
        saved.results()
    saved.path.write_bytes(saved.path.read_bytes().replace(b"2.5", b"nan"))
    with pytest.raises(SystemExit, match="line 3: nan is not a time"):  # it would pass any limit
        saved.results()


def test_regressions_in_one_case_or_in_the_mean(part):
    regression = part("regression")

    def complaints(first, second):
        return regression.complaints({"sum": first, "max": second}, regression.Limits(1.15, 1.05))

    assert complaints(1.1, 0.95) == []
    assert complaints(1.1, 1.1) == ["the geometric mean is 1.10× slower"]
    assert complaints(1.2, 0.5) == ["sum is 1.20× slower"]
    assert complaints(1, None) == ["max failed"]


def test_the_hosts_time_is_held_to_its_hardwares_baseline(part, monkeypatch, tmp_path):
    machine, ratios = part("reporting.store").Machine, {}
    worker = part("reporting.worker").Worker
    monkeypatch.setattr(worker, "host_ratio", lambda _, case, __: ratios.get(case.label, 0.5))

    def run(hardware, *flags):
        monkeypatch.setattr(worker, "host_machine", lambda _: machine(hardware, "PyTorch 0"))
        part("regression").main(
            ["--only", "host", "--device", "cpu", "--results", str(tmp_path), *flags]
        )

    run(H100, "--update")
    with pytest.raises(SystemExit, match="no whole baseline for Another card"):
        run("Another card")
    ratios["gin on new graphs"] = 0.7
    run("Another card", "--update")
    run("Another card")
    with pytest.raises(SystemExit, match=r"^host: gin on new graphs is 1\.40× slower$"):
        run(H100)


def test_every_case_of_the_host_runs(part, device):
    setup = part("reporting.worker").Setup(device)
    for case in part("reporting.host_baseline").CASES:
        assert part("reporting.host").ratio(setup, case, seconds=0) > 0


def test_a_wrong_result_gets_no_time(part, monkeypatch):
    measure, cells = part("reporting.measure"), part("reporting.cells")
    setup = part("reporting.worker").Setup("cpu", shrink=3000)
    cell = cells.standard("arxiv-sized", "sum", "fp32")
    assert measure.measure(setup, cell).error < 1e-5
    monkeypatch.setattr("edgefuse.Graph.optimize", lambda graph: graph.with_self_loops())
    result = measure.measure(setup._replace(shrink=3001), cell)
    assert (result.ms, result.failure) == (None, "wrong result")


@pytest.mark.slow
def test_a_crash_costs_only_its_cell(part, tmp_path):
    # Workers import this first. Compiling then kills the process, as a kernel's fault can.
    (tmp_path / "crashing.py").write_text(
        "import os, torch, report\n"
        "torch.compile = lambda *args, **kwargs: os._exit(1)\n"
        "if __name__ == '__main__':\n"
        "    report.main()\n"
    )
    ring = torch.arange(9)
    (tmp_path / "graphs").mkdir()
    part("numpy").savez(tmp_path / "graphs/github.npz", indptr=ring, indices=ring[:8].roll(1))
    flags = "--device cpu --graphs github --ops gt --precisions fp32 --systems plain pyg_compiled"
    command = [sys.executable, tmp_path / "crashing.py", "shapes", *flags.split()]
    paths = os.pathsep.join([str(SCRIPTS), *sys.path])
    subprocess.run(
        [*command, "--data", tmp_path, "--results", tmp_path],
        check=True,
        env=os.environ | {"PYTHONPATH": paths},
    )
    measured = part("reporting.store").Store(tmp_path).results().measured
    outcomes = sorted((cell.system, result.failure) for cell, result in measured.items())
    assert outcomes == [("plain", "")] * 5 + [("pyg_compiled", "crashed")] * 5
