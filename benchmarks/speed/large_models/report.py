"""The table, and the targets that it misses."""

from benchmarks.common.results import print_table
from benchmarks.speed.large_models.arms import EARLY, OURS, OWN, PLAIN
from benchmarks.speed.large_models.as_cuda import NOISE_OPERATIONS
from benchmarks.speed.large_models.roofline import BYTES, FULL_FLOPS, HALF_FLOPS, INTEGER_OPERATIONS
from benchmarks.speed.large_models.rows import Row

MEMORY_TARGET, WAITS_TARGET, DEAREST = 1.5, 2, 25
Results = dict[Row, dict[str, dict]]
COUNTED = f"""\
These are estimates from counting, not times. Each operation gets the longer of its matrix work and its bytes
on an H100: {HALF_FLOPS / 1e12:.0f} TFLOP/s in bfloat16, otherwise {FULL_FLOPS / 1e12:.0f}, and \
{BYTES / 1e12:.0f} TB/s. Python and kernel launches cost nothing.
noiseplan's noise is declared, not seen: one kernel that reads and writes the sum, reads the history, writes
one row of it, and does {NOISE_OPERATIONS} integer operations an entry, at \
{INTEGER_OPERATIONS / 1e12:.0f}e12 a second.
The peers' noise is charged by its bytes. Opake's clipping kernel is declared as two reads of the records'
gradients. Its other Triton kernels are counted as torch's operations, so it may do better on a GPU."""


def memory_ratio(found: dict, plain: dict) -> float:
    return (found["peak"] - found.get("history", 0)) / plain["peak"]


def extra_waits(found: dict, plain: dict) -> int:
    return sum(found["waits"].values()) - sum(plain["waits"].values())


def mean_seconds(row: Row, arms: dict[str, dict]) -> float:
    """Of noiseplan's steps over the whole run, with those that measure a geometry."""
    later, early = arms[OURS]["seconds"], arms.get(EARLY, arms[OURS])["seconds"]
    return later + (early - later) * arms[OURS].get("early_steps", 0) / row.steps


def print_results(results: Results, *, counts: bool) -> None:
    kind, lines = "Estimate" if counts else "Time", []
    for row, arms in results.items():
        for arm, found in arms.items():
            cells = [""] * 8 + [found.get("failure", "")]
            if "failure" not in found and "failure" not in (plain := arms[PLAIN]):
                parts = f"{found['parts']} micro-batches" if found["parts"] > 1 else None
                mean = arm == EARLY and OURS in arms and mean_seconds(row, arms) / plain["seconds"]
                cells = [
                    f"{1e3 * found['seconds']:.1f}",
                    f"{found['seconds'] / plain['seconds']:.2f}",
                    row.target if arm == OURS else "",
                    f"{found['peak'] / 1e9:.1f}",
                    f"{memory_ratio(found, plain):.2f}",
                    f"{found['history'] / 1e9:.2f}" if "history" in found else "",
                    extra_waits(found, plain),
                    f"{found['operations']:,}",
                    ", ".join(
                        filter(None, [found.get("note"), parts, mean and f"the run's mean: {mean:.2f}"])
                    ),
                ]
            lines.append([row if arm == PLAIN else "", arm, *cells])
    memory = ["Peak, GB", "Over plain, less history", "History, GB"]
    header = [
        "Work",
        "Arm",
        f"{kind}, ms",
        "Over plain",
        "Target",
        *memory,
        "More waits",
        "Operations",
        "Notes",
    ]
    print_table(header, lines)


def print_profiles(results: Results, arm: str) -> None:
    for row, arms in results.items():
        if arm not in arms or "failure" in arms[arm] or "failure" in arms[PLAIN]:
            continue
        profiles = arms[arm]["profile"], arms[PLAIN]["profile"]
        pairs = {name: [each.get(name, (0, 0)) for each in profiles] for name in profiles[0] | profiles[1]}
        dearest = sorted(pairs, key=lambda name: max(seconds for seconds, _ in pairs[name]), reverse=True)
        lines = [
            [name, *(cell for seconds, calls in pairs[name] for cell in (f"{1e3 * seconds:.2f}", calls))]
            for name in dearest[:DEAREST]
        ]
        print_table([str(row), f"{arm}, ms", "Calls", f"{PLAIN}, ms", "Calls"], lines)
        print(f"Waits of {arm}: {arms[arm]['waits']}\nWaits of {PLAIN}: {arms[PLAIN]['waits']}\n")


def missed(results: Results) -> list[str]:
    return [
        f"{row.name}: {miss}" for row, arms in results.items() if OURS in arms for miss in misses(row, arms)
    ]


def misses(row: Row, arms: dict[str, dict]) -> list[str]:
    ours, plain = arms[OURS], arms[PLAIN]
    if failures := [f"{arm} {arms[arm]['failure']}" for arm in (PLAIN, OURS) if "failure" in arms[arm]]:
        return failures
    figures = {
        "time": (mean_seconds(row, arms) / plain["seconds"], row.target),
        "memory": (memory_ratio(ours, plain), MEMORY_TARGET),
        "waits": (extra_waits(ours, plain), WAITS_TARGET),
    }
    peers = {arm: found for arm, found in arms.items() if arm not in OWN and "failure" not in found}
    return [f"{name} {value:.3g} > {most}" for name, (value, most) in figures.items() if value > most] + [
        f"behind {arm}" for arm, found in peers.items() if found["seconds"] <= mean_seconds(row, arms)
    ]
