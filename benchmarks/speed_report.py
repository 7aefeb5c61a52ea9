"""The speed benchmark's table and plot."""

from pathlib import Path
from statistics import median

from tabulate import tabulate

AUC_TOLERANCE = 0.002


def forms(results: dict, contender: str) -> list[dict]:
    return [one for name, one in results.items() if f"{name}-".startswith(f"{contender}-")]


def baseline(results: dict, against: str) -> dict:
    """The result of `against`. For stock, that of the fastest form that was timed."""
    return max(forms(results, against), key=lambda one: one["samples_per_second"])


def ratios(results: dict, name: str, against: str) -> list[float]:
    """Speed-ups round by round, so that a slow spell of the machine touches both sides."""
    pairs = zip(
        baseline(results, against)["step_seconds"], results[name]["step_seconds"], strict=True
    )
    return [theirs / ours for theirs, ours in pairs]


def is_accurate(results: dict, name: str) -> bool:
    """Whether its AUC is near enough to stock's for its speed-up to count."""
    return results[name]["auc"] >= results["stock"]["auc"] - AUC_TOLERANCE


def table(case: dict) -> str:
    results, rows = case["results"], []
    for name, result in results.items():
        row = {"": name, "samples/s": f"{result['samples_per_second']:,.0f}"}
        for against in ("stock", "none"):
            if against in results:
                values = ratios(results, name, against)
                void = " AUC too low" * (against == "stock" and not is_accurate(results, name))
                row[f"x {against}"] = (
                    f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f}){void}"
                )
        row |= {
            "epoch 1/s": f"{result['first_epoch_samples_per_second']:,.0f}",
            "AUC": f"{result['auc']:.4f}",
            "ids": result["ids_per_step"] and f"{result['ids_per_step']:,.0f}",
            "rows": result["rows_per_step"] and f"{result['rows_per_step']:,.0f}",
            "MB sent": f"{result['bytes_per_step'] / 1e6:.2f}",
            "tables MB": f"{result['table_mb']:,.0f}",
            "peak MB": f"{result['peak_mb']:,.0f}",
        }
        rows.append(row)
    phases = [
        f"{name}, ms: " + ", ".join(f"{phase} {ms:.1f}" for phase, ms in result["phase_ms"].items())
        for name, result in results.items()
        if result["phase_ms"]
    ]
    title = f"\n{case['workload']}, {case['ranks']} {case['device']} rank(s)"
    return "\n".join([title, tabulate(rows, "keys", disable_numparse=True), *phases])


def memory_share(results: dict, name: str, against: str) -> float:
    """For stock, the tables of its smallest form count."""
    ours, theirs = (min(one["table_mb"] for one in forms(results, n)) for n in (name, against))
    return ours / theirs


def plot(cases: list[dict], file: Path) -> None:
    """Speed, with its range over the rounds, and table memory, relative to the first contender."""
    from matplotlib.figure import Figure

    first, *others = (name for name in cases[0]["results"] if not name.startswith("stock-"))
    others = others or [first]
    figure = Figure(figsize=(9, 1.3 + 0.28 * len(others) * len(cases)), layout="constrained")
    (speed, memory), height = figure.subplots(1, 2, sharey=True), 0.8 / len(others)
    for place, name in enumerate(others):
        spreads = [ratios(case["results"], name, first) for case in cases]
        errors = [[abs(end(s) - median(s)) for s in spreads] for end in (min, max)]
        rows = [row - 0.4 + (place + 0.5) * height for row in range(len(cases))]
        bars = speed.barh(rows, [*map(median, spreads)], height, xerr=errors, label=name)
        speed.bar_label(bars, fmt="%.1f", padding=3)
        shares = [memory_share(case["results"], name, first) for case in cases]
        memory.bar_label(memory.barh(rows, shares, height), fmt="{:.0%}", padding=3)
    speed.set_yticks(range(len(cases)), [case["workload"] for case in cases])
    speed.set_xlabel(f"speed over {first}, {cases[0]['ranks']} {cases[0]['device']} rank(s)")
    speed.invert_yaxis()
    memory.set_xlabel(f"table memory, of {first}'s")
    memory.xaxis.set_major_formatter("{x:.0%}")
    for axes in (speed, memory):
        axes.axvline(1, color="grey", linestyle="--", zorder=0)
        axes.margins(x=0.12)
    figure.legend(loc="outside upper center", ncols=len(others))
    figure.savefig(file, dpi=110)
