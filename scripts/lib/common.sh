# shellcheck shell=bash
# What the scripts share. Source it; do not run it.

say() {
  echo "${0##*/}: $*" >&2
}

die() {
  say "$@"
  exit 125
}

kvm_is_usable() {
  [[ ${GUESTFLOW_NO_KVM:-} != 1 && -c /dev/kvm ]] && (: <>/dev/kvm) 2>/dev/null
}

require_cargo() {
  [[ $(uname -sm) == "Linux x86_64" ]] || die "guests run on x86-64 Linux only, and this is $(uname -sm)"
  command -v cargo >/dev/null || die "cargo is missing; install Rust 1.95 or later, for example with rustup"
}

# Installs those of the given Debian or Ubuntu packages that are missing.
install_packages() {
  local package missing=() as_root=()
  if ! command -v apt-get >/dev/null; then
    say "this system has no apt, so make sure that it has the equivalents of: $*"
    return
  fi
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) =~ (^|[[:space:]])installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "packages are missing; as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing with apt: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq >&2 || say "apt could not refresh all of its lists; trying with those it has"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" \
    >/dev/null || die "apt could not install: ${missing[*]}"
}

# Runs cargo with the given arguments, and prints the path of each program that it built.
built_programs() {
  cargo "$@" --message-format=json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}

# Prints the ELF file inside the bzImage $1, found by the fields of the boot protocol.
unpack_kernel() {
  local sectors offset length start tool
  read -r sectors < <(od -An -tu1 -j 0x1f1 -N 1 "$1")
  read -r offset length < <(od -An -tu4 -j 0x248 -N 8 "$1")
  start=$(((sectors + 1) * 512 + offset))
  # zstd reads gzip and xz too.
  if [[ $(od -An -tx4 -j $start -N 4 "$1") == *184c2102 ]]; then tool=lz4; else tool=zstd; fi
  # The last four bytes are the unpacked size.
  head -c $((start + length - 4)) "$1" | tail -c +$((start + 1)) | $tool -dcq
}

# Puts a Python on the PATH that has DuckDB and the other readers of guestflow's exports.
install_readers() {
  local venv=${XDG_CACHE_HOME:-$HOME/.cache}/guestflow/readers
  python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
  if ! cmp -s tests/readers/requirements.txt "$venv/requirements.txt"; then
    say "installing with pip, into $venv"
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile -r tests/readers/requirements.txt
    cp tests/readers/requirements.txt "$venv"
  fi
  export PATH=$venv/bin:$PATH
}
