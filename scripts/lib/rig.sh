# shellcheck shell=bash
# What the two rigs share: a distribution kernel with its KVM modules, and the command's environment.

# shellcheck source=scripts/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# The folder for what the calling rig prepares. Its name follows the scripts' text, so it never goes stale.
cache_folder() {
  local version
  version=$(cat "$0" "${BASH_SOURCE[0]}" | cksum)
  echo "${RIG_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/guestflow/rigs}/${0##*/}-${version%% *}"
}

# The packages with the kernel and modules of the first of the given meta-packages that apt knows.
kernel_packages() {
  local -x LC_ALL=C
  local meta packages
  for meta; do
    packages=$(apt-cache depends "$meta" 2>/dev/null | grep -oP '^  Depends: \Klinux-image-[0-9].*') || continue
    # Ubuntu keeps the modules in packages of their own. Debian does since 6.19, and the kernel too.
    echo "$packages"
    apt-cache depends "$meta" "$packages" | grep -oP '^  Depends: \Klinux-(base|binary|modules|modules-extra)-[0-9].*' || true
    return
  done
}

# Unpacks the first available of the given kernels into ./kernel. It is not installed.
fetch_kernel() {
  local packages archive
  command -v apt-get >/dev/null || die "the rigs take their kernel from apt, so they need Debian or Ubuntu"
  mapfile -t packages < <(kernel_packages "$@" | sort -u)
  ((${#packages[@]})) || die "apt knows none of: $*; run 'apt-get update' as root and try again"
  say "downloading ${packages[*]} for the rig, once"
  apt-get download -qq "${packages[@]}" 2>apt.log ||
    die "the download failed; run 'apt-get update' as root and try again: $(<apt.log)"
  for archive in ./*.deb; do
    dpkg-deb -x "$archive" kernel
  done
  [[ -d kernel/lib ]] || ln -s usr/lib kernel/lib
}

# The bzImage of the kernel unpacked in $1. It is in boot/, or beside the modules.
kernel_image() {
  find "$1" -type f -name 'vmlinuz*' -print -quit
}

# The files of the given modules of the kernel unpacked in $1, each after those that it needs.
module_files() {
  local version PATH=$PATH:/usr/sbin:/sbin
  version=$(basename "$1"/lib/modules/*)
  [[ -e $1/lib/modules/$version/modules.dep ]] || depmod -b "$1" "$version"
  modprobe -C /dev/null -d "$1" -S "$version" -a --show-depends "${@:2}" | awk '$1 == "insmod" && !seen[$2]++ {print $2}'
}

# Writes ./vmlinuz, and ./initrd with BusyBox, the given modules, and standard input as the rest of its init script.
make_boot_files() {
  local order module
  mkdir -p root/{bin,modules,dev,proc,sys,tmp,host}
  cp "$(command -v busybox)" root/bin/
  module_files kernel "$@" | nl -w2 -nrz | while read -r order module; do
    zstd -dcfq "$module" >"root/modules/$order.ko"
  done
  {
    echo '#!/bin/busybox sh'
    echo '/bin/busybox --install -s /bin'
    cat
  } >root/init
  chmod +x root/init
  (cd root && find . | cpio -o -H newc --quiet) >initrd
  cp "$(kernel_image kernel)" vmlinuz
}

# Unless the folder $1 exists, makes it from the files that the caller's `prepare` leaves in ./ready.
prepare_once() (
  [[ ! -d $1 ]] || return 0
  mkdir -p "$(dirname "$1")"
  work=$(mktemp -d "$1.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  cd "$work" || exit
  mkdir ready
  prepare
  mv -T ready "$1" || [[ -d $1 ]] # another run may have got there first
)

# Prints a shell script that runs the given command in this folder, with the settings that matter to tests.
job_script() {
  local name
  for name in $(compgen -e | grep -E '^(CI|NO_COLOR|(CARGO|RUST|GUESTFLOW)[A-Z_]*)$' | grep -vx GUESTFLOW_NO_KVM); do
    echo "export $name=${!name@Q}"
  done
  echo "mkdir -p ${PWD@Q} && cd ${PWD@Q} && exec ${*@Q}"
}

# Exits with the status in the file $1. Without one, shows the end of the console log $2.
exit_as_the_command_did() {
  [[ ! -s $1 ]] || exit "$(<"$1")"
  die "the command did not finish; the rig's console ends with:"$'\n'"$(tail -n 20 "$2")"
}
