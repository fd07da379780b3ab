"""Rows as a table, and as JSON."""

import os
import platform
from dataclasses import asdict
from operator import itemgetter
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

WIDTH = 220  # When the output is not a terminal.
RESULTS = ("compared", "met", "cost_ratios", "met_against")


def number(value):
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values):
    if len(values) < 2:
        return "".join(map(number, values))
    return f"{number(median(values))} ({number(min(values))} to {number(max(values))})"


def target(row):
    if row.met is None:
        return ""
    bounds = {"≥": row.at_least, "≤": row.at_most}
    bound = ", ".join(f"{sign} {limit:.3g}" for sign, limit in bounds.items() if limit is not None)
    bound = f"vk {bound}" if row.absolute else bound
    return f"{bound} {'met' if row.met else 'MISSED'}"


def against_table(rows, commit):
    table = Table("Work", "Unit", "vk", commit, "Cost, as a ratio", "Target", box=box.SIMPLE)
    for row in rows:
        if row.other:
            verdict = f"≤ {row.of_other} {'met' if row.met_against else 'MISSED'}"
            cells = map(spread, (row.ours, row.other, row.cost_ratios))
            table.add_row(row.work, row.unit, *cells, verdict)
    return table


def show(rows, commit=None):
    figures = Table("Work", "Unit", "vk", "Beside", "", "Compared", "Target", box=box.SIMPLE)
    figures.caption = "Medians over the rounds, with the lowest and the highest."
    cpu = Table("Work", "With", "CPU seconds in a round", box=box.SIMPLE)
    shown = []
    for row in rows:
        compared = ("adds " if row.adds else "ratio ") + spread(row.compared) if row.beside else ""
        cells = spread(row.ours), row.beside, spread(row.baseline), compared
        figures.add_row(row.work, row.unit, *cells, target(row))
        if row.cpu not in shown:  # Rows from the same rounds share theirs.
            shown.append(row.cpu)
            for contender, processes in filter(itemgetter(1), row.cpu.items()):
                times = ", ".join(f"{name} {number(used)}" for name, used in processes.items())
                cpu.add_row(row.work, contender, times)
    console = Console(markup=False)
    if not console.is_terminal:
        console.width = WIDTH
    console.print(figures, cpu)
    if commit:
        console.print(against_table(rows, commit))


def as_json(rows, options, load):
    machine = {
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "load_at_start": load,
    }
    return {
        "machine": machine,
        "rounds": options.rounds,
        "scale": options.scale,
        "pods": options.pods,
        "against": options.against,
        "rows": [asdict(row) | {key: getattr(row, key) for key in RESULTS} for row in rows],
    }
