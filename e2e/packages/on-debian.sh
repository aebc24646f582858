#!/bin/sh
# Runs as root in a fresh Debian under systemd, with no network but its own. It follows docs/installing.md.
# /dist has the packages, and /built the second build of the agent.
exec >/check.log 2>&1
set -eux

eventually() {
    for _ in $(seq 300); do
        if "$@"; then return; fi
        sleep 0.2
    done
    journalctl --no-pager -n 40
    return 1
}
is_online() { drover hosts "$1" | grep -q online; }
runs() { [ "$(drover run "$1" --deliver-within 1m -- 'expr 40 + 2' | grep -c 42)" = 1 ]; }
agent_pid() { systemctl show --value --property MainPID drover-agent; }

cd /root
dpkg -i /dist/drover_*.deb /dist/drover-agent_*.deb
eventually curl -fs http://127.0.0.1:8420/readyz
[ "$(ps -o user= -C drover)" = drover ]
# This machine's name is in no DNS.
echo DROVER_ADVERTISE=127.0.0.1:8421 >/etc/default/drover
systemctl restart drover
eventually curl -fs http://127.0.0.1:8420/readyz
DROVER_TOKEN=$(cat /var/lib/drover/admin.token)
export DROVER_TOKEN
drover-agent --enrol --name h1 --join "$(drover join-token)"
systemctl enable --now drover-agent
runs h1

: The static agent finds users and their groups
useradd --groups adm guest
drover run h1 --run-as guest -- id | grep 'guest.*adm'
drover put h1 /etc/hostname /tmp/copy --owner guest:adm
[ "$(stat -c %U:%G /tmp/copy)" = guest:adm ]

: A restart, an upgrade of the package and an update each spare a running command
job=$(drover run h1 --async -- 'echo a; touch /root/begun; until [ -e /root/go ]; do sleep 0.1; done; echo b')
eventually test -e begun
systemctl restart drover-agent
dpkg -i /dist/drover-agent_*.deb
eventually is_online h1
pid=$(agent_pid)
version=$(/built/next --version | cut -d ' ' -f 2)
drover release keygen key
drover release publish /built/next --component agent --version "$version" --key key
drover release publish /bin/false --component agent --version broken --key key
drover release rollout "$version" h1
if drover release rollout broken h1; then exit 1; fi
[ "$(agent_pid)" = "$pid" ]
touch go
drover job wait "$job"
[ "$(drover job logs "$job" | grep -cx ' *[ab]')" = 2 ]
systemctl restart drover-agent
runs h1
drover hosts h1 | grep -F "$version"
dpkg --verify drover drover-agent

: The scheduler can try a build under its unit
drover release publish /bin/false --component server --version broken --key key
drover release schedulers broken | grep 'rolled back'

: Backup and restore
drover backup /var/tmp/saved
systemctl stop drover
mkdir old && mv /var/lib/drover/drover.db* old
chown drover /var/tmp/saved
# shellcheck disable=SC1091,SC2034 # The file is made above, and `set -a` exports.
(set -a; DROVER_DATA=/var/lib/drover; . /etc/default/drover; runuser -u drover -- drover restore /var/tmp/saved)
systemctl start drover
eventually curl -fs http://127.0.0.1:8420/readyz
runs h1

: The pasted line installs a service
dpkg --remove drover-agent
if systemctl is-active drover-agent; then exit 1; fi
DROVER_NAME=h2 DROVER_DATA=/var/lib/second sh -c "$(drover join-token --install sh)"
runs h2
systemctl is-enabled drover-agent
drover join-token --install powershell | grep windows-x86_64=

touch /root/passed
