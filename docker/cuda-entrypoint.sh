#!/bin/sh
# CUDA 13 needs driver 580. On an older one, NVIDIA's cuda-compat libraries stand in for the driver's
# own. They would fail on a newer one, so they are chosen here, for the server and its workers alike.
set -eu
report=${NVIDIA_VERSION_FILE:-/proc/driver/nvidia/version}
driver=$(sed -nE '1s/.* ([0-9]{3,})\.[0-9]+.*/\1/p' "$report" 2>/dev/null || true)
if [ -n "$driver" ] && [ "$driver" -lt 580 ]; then
    export LD_LIBRARY_PATH="/usr/local/cuda/compat${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
fi
exec /usr/local/bin/berth "$@"
