"""How sure a sample of answers can make us. SciPy loads on first use, being slow to."""

import math
from statistics import NormalDist


def loss_bound(lost: int, gained: int, count: int, confidence: float) -> float:
    """An upper bound on the loss of accuracy, from answers that went wrong and that came right.

    It is Tango's score bound for paired proportions, which holds up where both counts are near 0.
    """
    from scipy.optimize import brentq

    z = NormalDist().inv_cdf(confidence)

    def excess(loss: float) -> float:
        linear = -lost - gained + (2 * count - lost + gained) * loss
        root = math.sqrt(max(0.0, linear**2 + 8 * count * gained * loss * (1 - loss)))
        variance = count * ((root - linear) / (2 * count) + loss * (1 - loss))
        return count * loss - lost + gained - z * math.sqrt(max(0.0, variance))

    seen = (lost - gained) / count
    return 1.0 if lost == count else float(brentq(excess, seen + 1e-9, 1.0))


def examples_needed(bound: float, confidence: float) -> int:
    """To show that the loss is within `bound`, if no answer at all goes wrong."""
    return math.ceil(NormalDist().inv_cdf(confidence) ** 2 * (1 - bound) / bound)


def interval(right: int, count: int, confidence: float) -> tuple[float, float]:
    from scipy.stats import binomtest

    low, high = binomtest(right, count).proportion_ci(confidence, method="wilson")
    return float(low), float(high)
