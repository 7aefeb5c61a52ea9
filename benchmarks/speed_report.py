"""The speed benchmark's table and plot."""

from pathlib import Path
from statistics import median

from tabulate import tabulate

AUC_TOLERANCE = 0.002


def baseline(results: dict, against: str) -> dict:
    """The result of `against`. For stock, that of the fastest form that was timed."""
    names = [name for name in results if name.partition("-")[0] == against]
    return max((results[name] for name in names), key=lambda one: one["samples_per_second"])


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


def plot(cases: list[dict], file: Path) -> None:
    """Speed relative to the first contender, with the range over the rounds."""
    from matplotlib.figure import Figure

    names = list(cases[0]["results"])
    figure = Figure(figsize=(8, 1.5 + 0.25 * len(names) * len(cases)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(names)
    for place, name in enumerate(names):
        spreads = [ratios(case["results"], name, names[0]) for case in cases]
        middles = [median(spread) for spread in spreads]
        errors = [[abs(end(s) - median(s)) for s in spreads] for end in (min, max)]
        rows = [row - 0.4 + (place + 0.5) * height for row in range(len(cases))]
        axes.bar_label(
            axes.barh(rows, middles, height, xerr=errors, label=name), fmt="%.2f", padding=3
        )
    axes.set_yticks(range(len(cases)), [case["workload"] for case in cases])
    axes.set_xlabel(f"speed over {names[0]}, {cases[0]['ranks']} {cases[0]['device']} rank(s)")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(names))
    figure.savefig(file, dpi=120)
