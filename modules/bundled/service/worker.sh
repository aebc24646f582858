#!/bin/sh
set -eu
. ./drover.sh

name=$DROVER_PARAM_NAME
action=$DROVER_PARAM_ACTION

refuse() {
    printf '%s\n' "$1" >&2
    drover_object name "$name" action "$action" error "$1"
    exit 2
}

has() {
    command -v "$1" >/dev/null 2>&1
}

# The tools would take these for an option, a path or a pattern of many services.
case $name in
    '' | [-.]* | *[!A-Za-z0-9@_.:+\\-]*) refuse "not a service's name: $name" ;;
esac

if has systemctl; then
    manager=systemctl
    set -- systemctl "$action" "$name"
    # `systemctl status` would add the service's log.
    [ "$action" != status ] || set -- systemctl is-active "$name"
elif has service; then
    manager=service
    set -- service "$name" "$action"
    # `service` knows nothing of what starts at boot.
    case $action in
        enable | disable)
            if has update-rc.d; then
                set -- update-rc.d "$name" "$action"
            elif ! has chkconfig; then
                refuse "$action needs systemctl, update-rc.d or chkconfig on the PATH"
            elif [ "$action" = enable ]; then
                set -- chkconfig "$name" on
            else
                set -- chkconfig "$name" off
            fi
            ;;
    esac
else
    refuse "neither systemctl nor service is on the PATH"
fi

# Not a pipe, which a daemon could inherit and hold open for good.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
code=0
"$@" </dev/null >"$log" 2>&1 || code=$?
output=$(cat "$log")

running=false
if [ "$action" = status ]; then
    [ "$code" -ne 0 ] || running=true
elif [ "$manager" = systemctl ]; then
    if systemctl is-active "$name" >/dev/null 2>&1; then running=true; fi
elif service "$name" status >/dev/null 2>&1; then
    running=true
fi

printf '{"name":%s,"action":%s,"manager":"%s","running":%s,"exit_code":%d,"output":%s}' \
    "$(drover_json "$name")" "$(drover_json "$action")" "$manager" "$running" "$code" \
    "$(drover_json "$output")"
[ "$code" -eq 0 ] || printf '%s exited with %d\n' "$*" "$code" >&2
exit "$code"
