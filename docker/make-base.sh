#!/bin/sh
# Usage: make-base.sh runtime|build|python|compat TAG
# Makes a base image with debootstrap, for a Debian host that cannot pull one. Needs root.
# `compat` holds only NVIDIA's cuda-compat, from conda-forge, and needs micromamba instead.
set -eu
kind=$1 tag=$2
docker image inspect "$tag" >/dev/null 2>&1 && exit
root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

if [ "$kind" = compat ]; then
    micromamba create --yes --quiet --no-deps --prefix "$root/conda" --channel conda-forge 'cuda-compat-impl>=580' >/dev/null
    mkdir -p "$root/image/usr/local/cuda"
    cp -a "$(dirname "$(find "$root/conda" -name libcuda.so.1)")" "$root/image/usr/local/cuda/compat"
    tar -C "$root/image" -c . | docker import - "$tag"
    exit
fi

# The host's own release, so that a binary built here runs there.
. /etc/os-release
packages=ca-certificates
if [ "$kind" = python ]; then packages=$packages,python3,python3-venv; fi
debootstrap --variant=minbase --include=$packages "$VERSION_CODENAME" "$root" ${DEBIAN_MIRROR:-} >/dev/null
rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/* "$root"/usr/share/doc "$root"/usr/share/locale
path=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin trust=

if [ "$kind" = build ]; then
    mkdir -p "$root/opt/rust"
    for part in bin lib; do cp -a "$(rustc --print sysroot)/$part" "$root/opt/rust/"; done
    path=/opt/rust/bin:$path
fi
if [ "$kind" != runtime ]; then
    # The build fetches packages, so it trusts what the host trusts.
    if [ -d /usr/local/share/ca-certificates ]; then cp -rL /usr/local/share/ca-certificates "$root/usr/local/share/"; fi
    cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"
    trust=" PIP_CERT=/etc/ssl/certs/ca-certificates.crt"
    # A mirror of the archive may be older than its expiry date.
    apt-config dump Acquire::Check-Valid-Until Acquire::Check-Date >"$root/etc/apt/apt.conf.d/50host"
fi
tar -C "$root" -c . | docker import --change "ENV PATH=$path$trust" - "$tag"
