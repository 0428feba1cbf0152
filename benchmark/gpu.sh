#!/bin/sh
# Checks this machine's GPUs, then measures SPECTRE against plain decoding, STANDALONE and EAGLE-3.
# Arguments go to `sglang-spec bench`. docs/gpu.md lists the variables.
set -eu
cd "$(dirname "$0")/.."
[ ! -d .venv/bin ] || PATH="$PWD/.venv/bin:$PATH"

# An EAGLE-3 head fits only the model that it was trained for.
[ -n "${MODEL:-}" ] || EAGLE3="${EAGLE3-Tengyunw/qwen3_8b_eagle3}"
MODEL="${MODEL:-Qwen/Qwen3-8B}"
DRAFT_MODEL="${DRAFT_MODEL:-Qwen/Qwen3-0.6B}"
RESULTS="${RESULTS:-build/gpu}"

gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
if [ "$gpus" -eq 0 ]; then
    echo "PyTorch sees no GPU here. On a CPU, run 'make test' and 'sglang-spec bench'." >&2
    exit 2
fi
[ "$gpus" -gt 1 ] || echo "With one GPU the drafter takes time from the target." >&2

pytest test/gpu
sglang-spec doctor --model "$MODEL" --draft-model "$DRAFT_MODEL"

chain="--speculative-num-steps 4 --speculative-eagle-topk 1 --speculative-num-draft-tokens 5"
rival() {
    echo "--rival=--speculative-algorithm $1 --speculative-draft-model-path $2 $chain"
}
[ -z "${EAGLE3:-}" ] || set -- "$(rival EAGLE3 "$EAGLE3")" "$@"

mkdir -p "$RESULTS"
# The pools are capped so that a drafter fits beside a target.
sglang-spec bench --model "$MODEL" --draft-model "$DRAFT_MODEL" \
    --model-flags="--max-total-tokens 32768 ${MODEL_FLAGS:-}" \
    --drafter-flags="--max-total-tokens 32768 --base-gpu-id $((gpus - 1))" \
    --concurrency 1,8,32 --max-new-tokens 256 --no-total-baseline --low-memory \
    --allow-mismatch --log-dir "$RESULTS" --output "$RESULTS/bench.json" \
    "$(rival STANDALONE "$DRAFT_MODEL")" "$@"
