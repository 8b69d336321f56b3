#!/bin/bash
# In a guest: times each workload bare, under the broker with and without reads trapped, inside a run
# under eBPF, and outside while that run is live.
set -eu
export HOME=/tmp/home
mkdir -p $HOME/project
cd $HOME/project
cp -r /usr/lib/python3* /bundle/probe .
git init -q
git add -A
sleep 2
git status >/dev/null

cat >work <<'END'
time_it() {
    for _ in 1 2 3; do
        from=${EPOCHREALTIME/./}
        "$@" >/dev/null
        echo $((${EPOCHREALTIME/./} - from))
    done | sort -n | sed -n 2p
}
time_it ./probe opens "$PWD/work" 10000
time_it grep -rc import python3*
time_it git status
time_it python3 -c 'import asyncio, decimal, email.mime.text, http.server, json, unittest'
time_it sh -c 'for a in 0 1 2 3 4; do for b in 0 1 2 3 4 5 6 7 8 9; do /bin/true; done; done'
END
names=("10,000 opens" "grep -r" "git status" "Python imports" "50 execs")

mapfile -t bare < <(bash -e work)
cat >../walls.toml <<'END'
version = 1
extends = []
files = { read = ["/{usr,bin,lib,lib64,etc}"], write = ["."], private = ["~"] }
exec.allow = ["*"]
env.pass = ["PATH"]
END
mapfile -t walls < <(agent-run -q --decider broker -p ../walls.toml -- bash -e work)
mapfile -t broker < <(agent-run -q --decider broker -- bash -e work)
coproc agent-run -q --decider ebpf -- bash -ec 'bash -e work; read -r'
mapfile -t -n ${#names[@]} inside <&"${COPROC[0]}"
mapfile -t outside < <(bash -e work)
echo >&"${COPROC[1]}"
wait

ratio() {
    local hundredths=$((($1 * 100 + $2 / 2) / $2))
    printf '%7d.%02dx' $((hundredths / 100)) $((hundredths % 100))
}
printf '%-16s%11s%11s%11s%11s%11s\n' "" bare eBPF outside untrapped broker
for at in "${!names[@]}"; do
    printf '%-16s%11d' "${names[at]}" "${bare[at]}"
    ratio "${inside[at]}" "${bare[at]}"
    ratio "${outside[at]}" "${bare[at]}"
    ratio "${walls[at]}" "${bare[at]}"
    ratio "${broker[at]}" "${bare[at]}"
    echo
done
