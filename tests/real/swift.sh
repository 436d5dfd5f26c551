#!/usr/bin/env bash
# Runs a command where Swift 6 is at hand: here if it is installed, and else in a Debian 13 chroot. The first call
# makes that, which needs root and debootstrap, and takes 2.4 GB and a few minutes.
set -euo pipefail
if command -v swift > /dev/null; then exec "$@"; fi
checkout=$(cd "$(dirname "$0")/../.." && pwd)
root=${SWIFT_ROOT:-$checkout/.swift}
if [ ! -d "$root/usr/libexec/swift" ]; then
  debootstrap --include=swiftlang,swiftlang-dev,libc6-dev,libstdc++-14-dev,binutils-gold trixie "$root" >&2
fi
# The mounts are private to this command, and end with it.
exec unshare --mount bash -c '
  for folder in /proc /dev /tmp "$1"; do mkdir -p "$0$folder" && mount --bind "$folder" "$0$folder"; done
  exec chroot "$0" env --chdir="$2" HOME=/tmp PATH=/usr/bin:/usr/libexec/swift/bin "${@:3}"' "$root" "$checkout" "$PWD" "$@"
