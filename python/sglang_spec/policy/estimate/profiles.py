"""Cost profiles that no server wrote."""

import numpy as np

from sglang_spec.policy.cost import FORMAT_VERSION, Profile


def linear(step_s: float, row_s: float) -> Profile:
    """`step_s` for one row, and `row_s` for each further one."""
    return Profile(FORMAT_VERSION, {}, [1, 2], [step_s, step_s + row_s], 0.0, 0.0, 0.0)


def fitted(steps: list[tuple[float, float]]) -> Profile:
    """The line through steps, each of which is its rows and its time."""
    rows, times = np.array(steps).T
    if rows.max() > 1.5 * rows.min():  # or else a row's cost cannot be told from a step's
        row_s, step_s = np.polyfit(rows - 1, times, 1, w=1 / times).tolist()
        if min(row_s, step_s) > 0:
            return linear(step_s, row_s)
    return linear(float(np.median(times)), 0.0)


def scaled(profile: Profile, factor: float) -> Profile:
    """The same server on a machine that takes `factor` times as long."""
    slopes = (
        profile.per_request_s,
        profile.per_key_s,
        profile.per_pair_s,
        profile.per_verified_key_s,
    )
    seconds = [factor * time for time in profile.seconds]
    return Profile(
        FORMAT_VERSION, profile.key, profile.rows, seconds, *(factor * s for s in slopes)
    )
