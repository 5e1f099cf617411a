#!/bin/sh
# Usage: deploy/install.sh cpu|cuda PYTHON PIP_ARGUMENT...
# Runs `pip install` at the pinned versions, for the Makefile and the Dockerfile alike.
set -eu
torch=$1 python=$2
shift 2
constraints=$(dirname "$0")/../constraints.txt

# On Linux the usual torch brings several GB of CUDA libraries. Only torch itself is taken from
# PyTorch's index, and one attempt decides whether that can be reached.
if [ "$torch" = cpu ] && [ "$(uname -s)" = Linux ]; then
    "$python" -m pip install --constraint "$constraints" --no-deps --retries 0 --timeout 10 \
        --index-url "${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}" torch ||
        echo "The CPU build of torch is out of reach; installing the usual one."
fi
exec "$python" -m pip install --constraint "$constraints" "$@"
