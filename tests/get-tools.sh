#!/usr/bin/env bash
# Puts the programs that the tests need into PREFIX/bin, unless the system has them already.
#
# On Debian and Ubuntu it unpacks their packages under PREFIX/tools, with any libraries that the
# system lacks. No package is installed, so that needs no root and starts no service.
set -euo pipefail

if (($# < 2)); then
  echo "usage: $0 PREFIX {promtool|strace|ip|chromium}..." >&2
  exit 2
fi
prefix=$1
[[ $prefix == /* ]] || prefix=$PWD/$prefix
shift
# tests/conftest.py looks in the same places.
PATH=$PATH:$prefix/bin:/usr/sbin:/sbin

is_there() {
  type -P "$1" >/dev/null || { [[ $1 == chromium ]] && type -P google-chrome >/dev/null; }
}

give_up() {
  echo "The tests need these programs, and cannot fetch them: $1" >&2
  for tool in "${missing[@]}"; do
    is_there "$tool" && continue
    case $tool in
      promtool) echo "  promtool, which comes with Prometheus: https://prometheus.io/download" ;;
      ip) echo "  ip, from the package iproute2 or iproute" ;;
      chromium) echo "  chromium, or google-chrome" ;;
      *) echo "  $tool" ;;
    esac >&2
  done
  echo "Install them on the PATH, and run make again." >&2
  exit 1
}

# apt gets lists of its own, since only root may update the system's. Its hooks are left out, since
# they wake services and clean the system's cache.
configure_apt() {
  mkdir -p "$scratch/lists/partial" "$scratch/cache/archives/partial"
  cat >"$scratch/apt.conf" <<CONF
Dir::State::Lists "$scratch/lists";
Dir::Cache "$scratch/cache";
Debug::NoLocking "true";
APT::Sandbox::User "$(id -un)";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
CONF
}

apt_get() {
  apt-get -qq --config-file "$scratch/apt.conf" "$@"
}

# Prints those of these packages, and of their dependencies, that the system lacks. The C library
# is left out, since it must match the system's loader.
lacking() {
  apt_get install --simulate --reinstall --no-install-recommends "$@" |
    awk '$1 == "Inst" && $2 != "libc6" { print $2 }'
}

has_package() {
  lacking "$1" >/dev/null 2>&1
}

unpack() {
  local folder=$1 packages
  shift
  packages=$(mktemp -d -p "$scratch")
  (cd "$packages" && apt_get download "$@") || give_up "apt could not download their packages."
  rm -rf "$folder"
  mkdir -p "$folder"
  for package in "$packages"/*.deb; do
    dpkg-deb --extract "$package" "$folder"
  done
}

unpack_with_libraries() {
  local folder=$1 names
  shift
  names=$(lacking "$@") || give_up "apt has no package $1 that it can install."
  # shellcheck disable=SC2086
  unpack "$folder" $names
}

# Writes PREFIX/bin/TOOL, which runs the unpacked program. Further arguments are NAME=VALUE.
expose() {
  local tool=$1 folder=$2 program=$3 libraries
  shift 3
  # Chromium's sound library keeps a part of itself in a folder of its own.
  libraries=$(find "$folder" -maxdepth 4 -type d \
    \( -path '*/lib/*-linux-gnu' -o -path '*/lib/*-linux-gnu/pulseaudio' \) -printf '%p:')
  {
    echo '#!/usr/bin/env bash'
    printf 'exec env'
    printf ' %q' "LD_LIBRARY_PATH=$libraries$folder/usr/lib" "$@" "$program"
    echo ' "$@"'
  } >"$scratch/$tool"
  mkdir -p "$prefix/bin"
  install -m 755 "$scratch/$tool" "$prefix/bin/$tool"
}

get_program() {
  local tool=$1 folder=$prefix/tools/$1
  case $tool in
    ip) unpack_with_libraries "$folder" iproute2 ;;
    strace) unpack_with_libraries "$folder" strace ;;
    # Older releases have it only in the server's package, whose dependencies it does not need.
    promtool) unpack "$folder" "$(has_package promtool && echo promtool || echo prometheus)" ;;
    *) give_up "$tool is not a program that this script knows." ;;
  esac
  expose "$tool" "$folder" "$(find "$folder" -type f -path "*bin/$tool" -print -quit)"
}

get_debians_chromium() {
  local folder=$prefix/tools/chromium
  unpack_with_libraries "$folder" chromium fonts-dejavu-core fonts-liberation
  cat >"$folder/fonts.conf" <<FONTS
<fontconfig>
  <cachedir>$folder/font-cache</cachedir>
  <dir>$folder/usr/share/fonts</dir>
  <include ignore_missing="yes">/etc/fonts/fonts.conf</include>
  <include ignore_missing="yes">$folder/usr/share/fontconfig/conf.avail/45-latin.conf</include>
  <include ignore_missing="yes">$folder/usr/share/fontconfig/conf.avail/49-sansserif.conf</include>
  <include ignore_missing="yes">$folder/usr/share/fontconfig/conf.avail/60-latin.conf</include>
</fontconfig>
FONTS
  expose chromium "$folder" "$folder/usr/lib/chromium/chromium" "FONTCONFIG_FILE=$folder/fonts.conf"
}

# Ubuntu's Chromium is a snap, which needs a service. So take the build that Playwright publishes.
get_playwrights_chromium() {
  local folder=$prefix/tools/chromium program
  PLAYWRIGHT_BROWSERS_PATH=$folder "$prefix/bin/playwright" install --no-shell chromium ||
    give_up "Playwright could not download Chromium."
  program=$(find "$folder" -type f -name chrome -print -quit)
  if ! "$program" --version >/dev/null 2>&1; then
    echo "Chromium lacks some libraries. Playwright installs them, and may ask for sudo."
    "$prefix/bin/playwright" install-deps chromium || give_up "Chromium lacks its libraries."
  fi
  expose chromium "$folder" "$program"
}

missing=()
for tool in "$@"; do
  is_there "$tool" || missing+=("$tool")
done
((${#missing[@]})) || exit 0
type -P apt-get >/dev/null || give_up "this system has no apt."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
configure_apt
echo "Fetching ${missing[*]} into $prefix/tools"
# One broken source fails the update, while the others may still have our packages.
apt_get update || true

for tool in "${missing[@]}"; do
  if [[ $tool != chromium ]]; then
    get_program "$tool"
  elif has_package chromium-common; then
    get_debians_chromium
  else
    get_playwrights_chromium
  fi
done
