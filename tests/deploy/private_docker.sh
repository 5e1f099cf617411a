#!/usr/bin/env bash
# Usage: private_docker.sh COMMAND...
# Runs COMMAND beside a Docker engine of its own, in namespaces that have no network. No image
# registry is needed: the base image is a Debian that holds Redis, HAProxy and the wheels to install.
# Run it as root on Debian, with the Python in .venv at that Debian's version, and on PATH the
# packages docker.io, debootstrap, iptables and iproute2, and docker-compose 2.24 or newer.
set -euo pipefail
cd "$(dirname "$0")/../.."
base=${XDG_CACHE_HOME:-$HOME/.cache}/baton-check/base

prepare() {
    for tool in dockerd docker docker-compose debootstrap iptables-legacy ip; do
        command -v $tool >/dev/null || { echo "$0 needs $tool; see its first lines" >&2; exit 1; }
    done
    if [[ ! -d $base/wheels ]]; then
        rm -rf --one-file-system "$base" && mkdir -p "$base"
        unshare --mount debootstrap --variant=minbase --include=python3-venv,redis-server,haproxy \
            "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$base"
        printf '[global]\nno-index = true\nfind-links = /wheels\n' >"$base/etc/pip.conf"
    fi
    # redis needs async-timeout on Debian 12's Python, 3.11.2.
    .venv/bin/pip download --quiet --constraint constraints.txt --dest "$base/wheels" \
        . setuptools async-timeout
    .venv/bin/python -c 'from baton.models.loading.hub import fetch_checkpoint
from tests.support.checkpoints import SMOL_135M
fetch_checkpoint(SMOL_135M, weights=True)'
}

start_engine() {
    mount -t tmpfs tmpfs /run
    ip link set lo up
    mkdir -p "$scratch"/{bin,config/cli-plugins}
    ln -s "$(command -v iptables-legacy)" "$scratch/bin/iptables"
    ln -s "$(command -v docker-compose)" "$scratch/config/cli-plugins/"
    export DOCKER_HOST=unix://$scratch/socket DOCKER_CONFIG=$scratch/config DOCKER_BUILDKIT=0
    echo '{}' >"$scratch/daemon.json"
    PATH=$scratch/bin:$PATH dockerd --config-file "$scratch/daemon.json" --host "$DOCKER_HOST" \
        --data-root "$scratch/data" >"$scratch/log" 2>&1 &
    trap "kill $! && wait $!" EXIT
    for _ in {1..60}; do docker version &>/dev/null && return || sleep 1; done
    cat "$scratch/log" >&2
    exit 1
}

if [[ ${1:-} != --inside ]]; then
    prepare
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    scratch=$scratch unshare --net --mount "$0" --inside "$@"
else
    start_engine
    tar -C "$base" -c . | docker import - baton-check-base
    export {BASE,REDIS,HAPROXY}_IMAGE=baton-check-base
    HF_HUB_OFFLINE=1 "${@:2}"
fi
