"""One line for each figure."""

from statistics import median


def spread(samples: list[float]) -> str:
    digits = 0 if median(samples) >= 100 else 2
    low, middle, high = min(samples), median(samples), max(samples)
    return f"{middle:,.{digits}f} ({low:,.{digits}f}-{high:,.{digits}f})"


def heading(title: str, peer: str = "TorchServe") -> None:
    print(f"\n{title:<40}{'berth':>26}{peer:>26}   berth is ahead by", flush=True)


def compare(
    name: str,
    ours: list[float],
    theirs: list[float],
    *,
    more_is_better: bool = False,
    target: float | None = None,
) -> None:
    ratio = median(ours) / median(theirs) if more_is_better else median(theirs) / median(ours)
    note = "" if target is None else verdict(ratio >= target, f"{target:.3g}x")
    print(f"{name:<40}{spread(ours):>26}{spread(theirs):>26}{ratio:>9.2f}x{note}", flush=True)


def alone(
    name: str, ours: list[float], *, at_most: float | None = None, at_least: float | None = None
) -> None:
    note = "" if at_most is None else verdict(median(ours) <= at_most, f"at most {at_most:g}")
    if at_least is not None:
        note = verdict(median(ours) >= at_least, f"at least {at_least:g}")
    print(f"{name:<40}{spread(ours):>26}{'':>36}{note}", flush=True)


def verdict(is_met: bool, target: str) -> str:
    return f"  target {target}: {'met' if is_met else 'MISSED'}"


def against_best(
    name: str, ours: list[float], peers: dict[str, list[float]], target: float | None = None
) -> None:
    """For rates. The slower peers follow, with no target."""
    ranked = sorted(peers, key=lambda peer: -median(peers[peer]))
    compare(f"{name}: {ranked[0]}", ours, peers[ranked[0]], more_is_better=True, target=target)
    for peer in ranked[1:]:
        compare(f"  {peer}", ours, peers[peer], more_is_better=True)


def percentages(parts: list[float], wholes: list[float]) -> list[float]:
    return [100 * part / whole for part, whole in zip(parts, wholes, strict=True)]
