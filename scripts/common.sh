# shellcheck shell=sh
# What the other scripts share. They source it from the repository's root.

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs those of the named Debian packages that are missing.
need_packages() {
    missing=
    for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
    done
    [ -z "$missing" ] && return
    as_root apt-get update -q
    # shellcheck disable=SC2086 # one word for each package
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $missing
}

# Installs what `cargo build` needs. Debian's own Rust is too old.
need_build_tools() {
    need_packages build-essential ca-certificates curl git libseccomp-dev pkg-config
    PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    wanted=$(sed -n 's/^rust-version = "1\.\(.*\)"/\1/p' Cargo.toml)
    found=$(rustc --version 2>/dev/null | cut -d. -f2)
    [ "${found:-0}" -ge "$wanted" ] && return
    command -v rustup >/dev/null ||
        curl --proto =https -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path --default-toolchain none
    rustup toolchain install "1.$wanted"
    export RUSTUP_TOOLCHAIN="1.$wanted"
}

# Puts Node.js 26 or later on PATH. Debian's own is too old.
need_node() {
    PATH=$PWD/target/node/bin:$PATH
    found=$(node --version 2>/dev/null | tr -d v | cut -d. -f1)
    [ "${found:-0}" -ge 26 ] && return
    release=https://nodejs.org/dist/latest-v26.x
    archive=$(curl --proto =https -sSf $release/SHASUMS256.txt | grep -o 'node-v[0-9.]*-linux-x64.tar.gz')
    mkdir -p target/node
    curl --proto =https -sSf "$release/$archive" | tar -xz -C target/node --strip-components=1
}
