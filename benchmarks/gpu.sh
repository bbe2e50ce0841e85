#!/usr/bin/env bash
# Run the CUDA tests and benchmarks from a checkout, with no install or network, within 8 minutes.
# Usage: benchmarks/gpu.sh [directory for the results]. PYTHON names the interpreter.
set -uo pipefail

python=${PYTHON:-python3}
checkout=$(cd "$(dirname "$0")/.." && pwd)
results=$(realpath -m "${1:-$checkout/out}")
cd "$checkout" || exit
export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")' || exit

# A stage that fails or runs out of time does not cost the later ones their turn.
status=0
stage() {
    local seconds=$1
    shift
    timeout "$seconds" "$python" -m "$@" && return
    echo "failed, or took over $seconds s: $*" >&2
    status=1
}

stage 240 pytest -q -m 'cuda and not huge'
stage 160 benchmarks --device cuda --seconds 0.4 --out "$results"
stage 65 benchmarks.precision --device cuda --seconds 0.4 --out "$results"
exit $status
