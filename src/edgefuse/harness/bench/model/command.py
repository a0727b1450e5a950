"""What ``gnn-benchmark --model`` does."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from edgefuse.errors import require_choice
from edgefuse.harness.bench.model import report
from edgefuse.harness.bench.model.contenders import CONTENDERS, ModelBenchmark
from edgefuse.harness.bench.report import describe_device
from edgefuse.harness.bench.runner import Failure
from edgefuse.harness.config.device import gpu_name
from edgefuse.harness.config.experiment import Configs
from edgefuse.harness.config.text import printable
from edgefuse.harness.config.versions import package_versions
from edgefuse.harness.outputs import keep_earlier, refuse_overwriting, save_json
from edgefuse.writing import check_writable, write_text


def benchmark_model(
    configs: Configs,
    names: Sequence[str] | None,
    *,
    iters: int,
    warmup: int,
    page: Path,
    json_out: Path | None,
) -> int:
    asked = [require_choice("way to run a model", name, CONTENDERS) for name in names or CONTENDERS]
    refuse_overwriting({"--html-out": page, "--json-out": json_out}, *vars(configs).values())
    benchmark = ModelBenchmark(configs)
    check_writable(page, "--html-out", [".html"])
    if json_out:
        check_writable(json_out, "--json-out")
    facts = {
        "Model": printable(configs.model.name),
        "Data": benchmark.description,
        "Device": describe_device(benchmark.device),
        "Precision": "bf16" if configs.training.training.use_amp else "fp32",
        "Steps": f"{iters:,} timed",
        "Versions": ", ".join(map(" ".join, package_versions().items())),
    }
    print(f"{facts['Model']}, {facts['Precision']}; {facts['Device']}\n{facts['Data']}")

    results = {}
    for name in dict.fromkeys(asked):
        print(f"  {name} ...", flush=True)
        results[name] = benchmark.measure(name, iters=iters, warmup=warmup)
    Console().print(report.table(results))
    for line in (*report.notes(results), report.verdict(results)):
        print(printable(line))

    keep_earlier(page)
    write_text(page, report.render_page(results, facts))
    print(f"Wrote {page}")
    if json_out:
        content = {
            "format_version": report.FORMAT_VERSION,
            "results": report.rows_of(results),
            "verdict": report.verdict(results),
            "iters": iters,
            "warmup": warmup,
            "device": str(benchmark.device),
            "gpu_name": gpu_name(benchmark.device),
            "versions": package_versions(),
            "config": configs.dump(),
        }
        save_json(json_out, content)
    failures = [each for each in results.values() if isinstance(each, Failure)]
    has_fault = any(each.label in ("wrong", "failed") for each in failures)
    return 1 if has_fault or len(failures) == len(results) else 0
