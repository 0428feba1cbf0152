"""PromQL for the servers that the dashboard's variables choose."""

VARIABLES = ("namespace", "job", "instance")


def scope(*labels: str) -> list[str]:
    return [f'{label}=~"${label}"' for label in labels]


def _selector(*matchers: str) -> str:
    return f"{{{', '.join([*scope(*VARIABLES), *matchers])}}}"


def series(name: str, *matchers: str) -> str:
    """One of our metrics, named without its prefix."""
    return f"sglang_spec_{name}{_selector(*matchers)}"


def _grouped(function: str, expression: str, by: str) -> str:
    return f"{function} by ({by}) ({expression})" if by else f"{function}({expression})"


def total(name: str, *matchers: str, by: str = "") -> str:
    return _grouped("sum", series(name, *matchers), by)


def mean(name: str, *matchers: str, by: str = "") -> str:
    return _grouped("avg", series(name, *matchers), by)


def rate(counter: str, *matchers: str, by: str = "") -> str:
    return _grouped("sum", f"rate({series(f'{counter}_total', *matchers)}[$__rate_interval])", by)


def added_up(counter: str, *matchers: str, by: str = "") -> str:
    """Over the dashboard's whole time range, and across restarts."""
    return _grouped("sum", f"increase({series(f'{counter}_total', *matchers)}[$__range])", by)


def share(part: str, whole: str) -> str:
    """A gap, and not NaN, where nothing happened."""
    return f"{part} / ({whole} > 0)"


def quantile(rank: float, histogram: str) -> str:
    """Of one of SGLang's histograms, which Prometheus may have with an underscore for the colon."""
    # A pattern for both names would be an error while one server's range holds both.
    buckets = " or ".join(
        f"rate(sglang{mark}{histogram}_bucket{_selector()}[$__rate_interval])" for mark in ":_"
    )
    return f"histogram_quantile({rank}, sum by (le) ({buckets}))"
