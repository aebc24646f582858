#!/bin/sh
# Runs on the scheduler by the rule in module.toml. Prints a queue as YAML or JSON, or nothing.
set -eu
. ./drover.sh

printf '{"steps":[%s]}\n' "$(drover_object id call target '*' module "$DROVER_MODULE")"
