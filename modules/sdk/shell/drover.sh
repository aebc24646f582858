# shellcheck shell=sh
# Drover's module SDK for POSIX sh. Load it with `. ./drover.sh`.
#
# Parameters are $DROVER_PARAM_<NAME>, stdout is the result, and a non-zero exit is failure.
# A Processor also has $DROVER_HOST, $DROVER_EXIT_CODE and $DROVER_DURATION_MS.

# drover_json TEXT: prints TEXT as a JSON string, with its quotes.
drover_json() {
    # In the C locale awk works on bytes, so UTF-8 passes through whatever the host's locale is.
    printf '%s\n' "$1" | LC_ALL=C awk '
        BEGIN { printf "\"" }
        NR > 1 { printf "\\n" }
        {
            gsub(/["\\]/, "\\\\&")
            if ($0 ~ /[\001-\037]/)
                for (i = 1; i < 32; i++) gsub(sprintf("%c", i), sprintf("\\u%04x", i))
            printf "%s", $0
        }
        END { printf "\"" }'
}

# drover_object [KEY TEXT]...: prints a JSON object whose values are strings.
drover_object() (
    comma=
    printf '{'
    while [ "$#" -gt 0 ]; do
        printf '%s%s:%s' "$comma" "$(drover_json "$1")" "$(drover_json "${2?no value for the key $1}")"
        comma=,
        shift 2
    done
    printf '}'
)

# drover_read_result: in a Processor, reads the Worker's result into $DROVER_RESULT.
drover_read_result() {
    # The dot keeps trailing newlines, which $(...) would drop.
    DROVER_RESULT=$(cat && printf .)
    DROVER_RESULT=${DROVER_RESULT%.}
}

# drover_record OBJECT: in a Processor, stores a JSON object.
drover_record() {
    printf '{"record":%s}\n' "$(printf '%s' "$1" | tr '\r\n' '  ')"
}

# drover_fail WHY: in a Processor, fails the Worker's result. The script goes on.
drover_fail() {
    printf '{"fail":%s}\n' "$(drover_json "$1")"
}
