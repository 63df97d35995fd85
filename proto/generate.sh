#!/bin/sh
# generate.sh PYTHON OUT: write the Python stubs to the folder OUT. PYTHON has grpcio-tools and mypy-protobuf.
set -eu
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
protos=$(dirname "$0")
PATH="$(cd "$(dirname "$1")" && pwd):$PATH" "$1" -m grpc_tools.protoc -I "$protos" --python_out="$scratch" \
  --grpc_python_out="$scratch" --mypy_out="quiet:$scratch" --mypy_grpc_out="quiet:$scratch" "$protos"/samebits/v1/*.proto
rm "$scratch"/samebits/v1/types_pb2_grpc.*
# The protobuf package is samebits.v1, but the Python package of that name is the server's library.
sed -i -E 's/^from samebits\.v1 /from samebits_client.v1 /; s/samebits\.v1\.([a-z]+_pb2)/samebits_client.v1.\1/g' \
  "$scratch"/samebits/v1/*
echo '"""Generated from proto/ by `make stubs`. Do not edit."""' > "$scratch/samebits/v1/__init__.py"
mkdir -p "$2"
rm -f "$2"/*.py "$2"/*.pyi
cp "$scratch"/samebits/v1/* "$2"
