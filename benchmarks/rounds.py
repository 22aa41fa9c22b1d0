"""Contenders take turns, so that a slow spell of the machine falls on all of them."""

import statistics


async def in_turns(contenders, rounds):
    """Each is an async function that measures once. Every round starts with the next one."""
    names = list(contenders)
    results = {name: [] for name in contenders}
    for turn in range(rounds):
        for place in range(len(names)):
            name = names[(turn + place) % len(names)]
            results[name].append(await contenders[name]())
    return results


def spread(values, digits=2):
    low, middle, high = (
        f"{value:.{digits}f}" for value in (min(values), statistics.median(values), max(values))
    )
    return f"{middle} ({low} to {high})"


def ratios(values, bases):
    """Round by round."""
    return [value / base for value, base in zip(values, bases, strict=True)]
