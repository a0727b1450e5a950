"""Saved results: a CSV file that grows by a row for each measurement, of which the last counts."""

import csv
import math
from pathlib import Path
from typing import NamedTuple

from reporting.cells import Cell, standard
from reporting.steps import Step, StepResult

FOLDER = Path(__file__).resolve().parents[1] / "results"
VERSION = "1"
OUT_OF_MEMORY, TOO_LARGE, TIMED_OUT = "out of memory", "too large", "timed out"
CRASHED, FAILED, WRONG = "crashed", "failed", "wrong result"


class Machine(NamedTuple):
    hardware: str
    software: str


class Result(NamedTuple):
    ms: float | None = None
    mib: float | None = None
    error: float | None = None
    """Relative to fp64; None if it was not checked."""
    failure: str = ""


class Time(NamedTuple):
    ms: float
    system: str
    recorded: bool


class Store:
    """The operations' results."""

    file, key_type, result_type = "cells.csv", Cell, Result

    def __init__(self, folder):
        self.path = folder / self.file
        self._types = (Machine, self.key_type, self.result_type)
        self._header = ["version", *(field for kind in self._types for field in kind._fields)]

    def add(self, machine, key, result):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", newline="", encoding="utf-8") as file:
            self._write(file, [(machine, key, result)], with_header=not file.tell())

    def results(self, hardware=None):
        """Of that hardware, or of the one measured last. Times of two kinds are never mixed."""
        rows = self.rows()
        hardware = hardware or (rows[-1][0].hardware if rows else "")
        return Results(hardware, [row for row in rows if row[0].hardware == hardware])

    def drop_replaced_rows(self):
        if not (rows := self.rows()):
            return
        age = {machine.hardware: place for place, (machine, _, _) in enumerate(rows)}
        rows.sort(key=lambda row: (age[row[0].hardware], row[1]))
        draft = self.path.with_suffix(".draft")
        with draft.open("w", newline="", encoding="utf-8") as file:
            self._write(file, rows, with_header=True)
        draft.replace(self.path)

    def rows(self):
        """The machine, key and result of each case, with the newest last."""
        if not self.path.exists():
            return []
        rows = {}
        with self.path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.reader(file)
            for fields in reader:
                if not fields or fields == self._header:
                    continue
                try:
                    machine, key, result = self._parse(fields)
                except ValueError as error:
                    raise SystemExit(f"{self.path}, line {reader.line_num}: {error}") from None
                rows.pop((machine.hardware, key), None)
                rows[machine.hardware, key] = machine, key, result
        return list(rows.values())

    def _write(self, file, rows, with_header):
        writer = csv.writer(file, lineterminator="\n")
        if with_header:
            writer.writerow(self._header)
        for machine, key, (*numbers, failure) in rows:
            texts = ["" if number is None else f"{number:.5g}" for number in numbers]
            writer.writerow([VERSION, *machine, *key, *texts, failure])

    def _parse(self, fields):
        if fields[0] != VERSION or len(fields) != len(self._header):
            raise ValueError(
                f"not a row of format version {VERSION}, with {len(self._header)} fields"
            )
        row = dict(zip(self._header, fields, strict=True))
        row |= {
            key: int(row[key]) for key, kind in self.key_type.__annotations__.items() if kind is int
        }
        row |= {key: float(row[key]) if row[key] else None for key in self.result_type._fields[:-1]}
        if row["ms"] is not None and not 0 <= row["ms"] < math.inf:
            raise ValueError(f"{row['ms']} is not a time")
        return [kind(*map(row.get, kind._fields)) for kind in self._types]


class StepStore(Store):
    """Those of whole steps."""

    file, key_type, result_type = "steps.csv", Step, StepResult

    def results(self, hardware):
        return {
            step: result for machine, step, result in self.rows() if machine.hardware == hardware
        }


class Results:
    """What was measured on one kind of hardware, and what was recorded for it."""

    def __init__(self, hardware, rows):
        self.hardware = hardware
        self.measured = {cell: result for _, cell, result in rows}
        self.software = {cell: machine.software for machine, cell, _ in rows}
        self.recorded = {}
        with (FOLDER / "recorded.csv").open(newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                card, *case = (row.pop(key) for key in ("card", "graph", "op", "precision"))
                if hardware == card:
                    times = {standard(*case).by(peer): ms for peer, ms in row.items()}
                    self.recorded |= {cell: float(ms) for cell, ms in times.items() if ms}

    def __getitem__(self, cell):
        return self.measured.get(cell, Result())

    def best(self, case, *systems):
        """The shortest time of these systems, measured or recorded; None if they have none."""
        times = [Time(self[case.by(each)].ms, each, False) for each in systems]
        times += [Time(self.recorded.get(case.by(each)), each, True) for each in systems]
        return min((time for time in times if time.ms is not None), default=None)
