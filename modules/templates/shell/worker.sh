#!/bin/sh
# Runs on the host. Its stdout is the result, its stderr is the log, and a non-zero exit is failure.
set -eu

printf '%s' "$DROVER_PARAM_TEXT"
