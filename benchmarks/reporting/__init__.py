"""The parts of `report.py` and `regression.py`.

| Subject       | What to measure | Measuring it            | Its tables              |
|---------------|-----------------|-------------------------|-------------------------|
| Whole steps   | `steps`         | `measure_step`, `waves` | `step_tables`, `chart`  |
| Operations    | `cells`         | `measure`               | `peers`, `costs`        |
| A layer's call| `host_baseline` | `host`                  |                         |

A `worker` measures in a process that may crash, `store` keeps the results, and `page` writes the
tables into the documents. Only a worker imports PyTorch.
"""
