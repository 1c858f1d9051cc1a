#!/usr/bin/env bash
# Installs Triton Inference Server with its Python backend, and what its gRPC client needs, under DIR.
# The tests find them through KL_TEST_SERVER=DIR. PYTHON names the tests' Python, which needs a shared libpython.
set -euo pipefail
[ $# -eq 1 ] || { echo "usage: $0 DIR" >&2; exit 2; }
folder=$1 python=${PYTHON:-python3}
wheels=(nvidia-pytriton==0.7.0 tritonclient==2.75.0 grpcio==1.86.1 python-rapidjson==1.26)
version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
# This release of the server passes text only under NumPy 1, which has no wheels past Python 3.12.
numpy1=(numpy==1.26.4 ml-dtypes==0.5.4)
stamp="$version ${wheels[*]} ${numpy1[*]}"

install() {  # FOLDER REQUIREMENT...
  if command -v uv > /dev/null; then
    uv pip install --quiet --no-deps --python "$(command -v "$python")" --target "$@"
  else
    "$python" -m pip install --quiet --no-deps --no-compile --target "$@"
  fi
}

[ "$(cat "$folder/installed" 2> /dev/null)" != "$stamp" ] || exit 0
if [ -n "$(ls -A "$folder" 2> /dev/null)" ] && [ ! -e "$folder/installed" ]; then
  echo "$folder holds other files. Give a new or empty folder." >&2
  exit 1
fi
rm -rf "$folder"
mkdir -p "$folder"
touch "$folder/installed"
install "$folder" "${wheels[@]}"
case $version in 3.1[0-2]) install "$folder/numpy1" "${numpy1[@]}" ;; esac
server=$folder/pytriton/tritonserver
cp "$server/python_backend_stubs/$version/triton_python_backend_stub" "$server/backends/python/"
chmod +x "$server/bin/tritonserver" "$server/backends/python/triton_python_backend_stub"
echo "$stamp" > "$folder/installed"
