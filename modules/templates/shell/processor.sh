#!/bin/sh
# Runs on the scheduler with each of the Worker's results. Optional: delete it if you need none.
# Only drover_record and drover_fail may write to stdout.
set -eu
. ./drover.sh

drover_read_result
drover_record "$(drover_object text "$DROVER_RESULT")"
if [ "$DROVER_RESULT" = fail ]; then
    drover_fail "the text is \"fail\""
fi
