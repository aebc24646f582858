#!/bin/sh
# Installs Drover's agent, enrols this host and starts it. `drover join-token --install sh` prints the line to paste.
# Arguments: the scheduler's URL, PLATFORM=SHA256 for each build (with commas), and a join token.
# DROVER_BIN is the folder to install into. The agent's own DROVER_* variables hold too.
set -eu

fail() {
    echo "error: $1" >&2
    exit 1
}

[ $# -eq 3 ] || fail "usage: install.sh URL PLATFORM=SHA256[,...] TOKEN"
url=$1 builds=$2 token=$3
platform=linux-$(uname -m)
digest=$(echo "$builds" | tr ',' '\n' | sed -n "s/^$platform=//p")
[ -n "$digest" ] || fail "the scheduler has no agent for $platform; publish one with 'drover release publish'"

if [ "$(id -u)" -eq 0 ]; then bin=${DROVER_BIN:-/usr/local/bin}; else bin=${DROVER_BIN:-$HOME/.local/bin}; fi
mkdir -p "$bin"
fresh=$(mktemp "$bin/.drover-agent.XXXXXX")
trap 'rm -f "$fresh"' EXIT
# The checksum vouches for the file, so the scheduler's certificate need not be known here.
curl -fsSkg "$url/install/agent/$digest" -o "$fresh"
[ "$(sha256sum <"$fresh" | cut -d ' ' -f 1)" = "$digest" ] || fail "the agent that arrived does not match its checksum"
chmod 755 "$fresh"
DROVER_JOIN=$token "$fresh" --enrol
sync "$fresh"
mv -f "$fresh" "$bin/drover-agent"

if [ "$(id -u)" -eq 0 ] && [ -d /run/systemd/system ]; then
    # The service needs the options that the host was enrolled with. They may hold a proxy's password.
    options=/etc/default/drover-agent
    mkdir -p /etc/default
    [ -e "$options" ] || (umask 077 && env | sed -n '/^DROVER_\(BIN\|JOIN\|TOKEN\|URL\)=/d; /^DROVER_/p' >"$options")
    sed "s|/usr/bin/|$bin/|" >/etc/systemd/system/drover-agent.service <<'UNIT'
@UNIT@
UNIT
    systemctl daemon-reload
    systemctl enable drover-agent
    systemctl restart drover-agent
    echo "The agent runs as the service drover-agent."
else
    setsid "$bin/drover-agent" </dev/null >/dev/null 2>&1 &
    echo "The agent runs as process $!, but not under systemd: see to it that $bin/drover-agent starts at each boot."
fi
