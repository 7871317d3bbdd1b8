#!/usr/bin/env bash
# Check truestep on a machine with a CUDA card, in under nine minutes: scripts/gpu_check.sh FOLDER
# PYTHON names another interpreter than `python3`. gpu_check.py says more.
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu_check.py" "$@"
