"""Writes reference.md from the code's own declarations: `python docs/reference.py`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from sglang_spec.config.declare import Flag
from sglang_spec.config.live import LIVE
from sglang_spec.config.metrics import MAX_PEER_LABELS, METRICS, Metric
from sglang_spec.config.options import DEFAULT_NUM_STEPS, FLAGS, MAX_DRAFT_TOKENS, MAX_NUM_STEPS

PAGE = Path(__file__).with_suffix(".md")
TEXT = """\
# Flags and metrics

`python docs/reference.py` writes this page from the code.

## Flags

These go to `python -m sglang.launch_server`, with `--speculative-algorithm SPECTRE`, or into its
`--config` file. A *live* one can also be changed with [`POST /spectre`](operating.md#the-switch).

{flags}

A target also reads two of SGLang's own flags.

| Flag | Default | Meaning |
|---|---|---|
| `--speculative-num-steps N` | {steps} | A model's longest draft, up to {most_steps}. \
A value below the default bounds every draft. Live, as `num_steps`. |
| `--speculative-num-draft-tokens N` | {most_rows}; 16 with DP attention or an all-to-all MoE \
backend | The most rows that one request has in a verify, up to {most_rows}. \
A sure match in [known text](known-text.md) may fill them. |

On a CPU, `SGLANG_SPEC_CPU_KERNELS` picks `portable`, `avx2`, `avx512` or `avx512_bf16` instead of
the best build that the CPU runs, and `OMP_NUM_THREADS` overrides the number of threads.
`SGLANG_SPEC_CPU_AS_GPU=1` makes a server on a CPU take every choice that it would take on a GPU,
such as the overlap scheduler, so that tests can run that code.

## Metrics

With `--enable-metrics` these are on SGLang's `/metrics`. `GET /spectre` always has them. The first
{peers} drafters or targets that a server meets get their own label, and later ones share `other`.

{metrics}
"""


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(head)} |", "|---" * len(head) + "|", *lines])


def flag_row(flag: Flag) -> list[str]:
    default = ",".join(map(str, flag.default)) if isinstance(flag.default, tuple) else flag.default
    shown = {None: "", True: "on", False: "off"}.get(default) if flag.parse is None else default
    spelling = f"{flag.spelling} {flag.metavar or ''}".strip()
    negation = f", `--no-{flag.spelling[2:]}`" if default is True else ""
    live = ", live" if any(flag.name in names for names in LIVE.values()) else ""
    return [
        f"`{spelling}`{negation}",
        f"{flag.role or 'both'}{live}",
        "" if shown in (None, "") else f"`{shown}`",
        flag.help,
    ]


def metric_row(metric: Metric) -> list[str]:
    labels = (
        f"`{name}`: {', '.join(values)}" if values else f"`{name}`"
        for name, values in metric.labels.items()
    )
    return [f"`{metric.exposed_name}`", metric.role or "both", "; ".join(labels), metric.help]


def render() -> str:
    return TEXT.format(
        flags=table(("Flag", "Role", "Default", "Meaning"), map(flag_row, FLAGS)),
        metrics=table(("Metric", "Role", "Labels", "Meaning"), map(metric_row, METRICS)),
        steps=DEFAULT_NUM_STEPS,
        most_steps=MAX_NUM_STEPS,
        most_rows=MAX_DRAFT_TOKENS,
        peers=MAX_PEER_LABELS,
    )


if __name__ == "__main__":
    PAGE.write_text(render())
