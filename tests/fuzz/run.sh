#!/bin/sh
# Fuzzes the config reader under ASan and UBSan:  tests/fuzz/run.sh [SECONDS]
# It needs clang with libFuzzer, and a Python that can run the tests, in $PYTHON.
set -eu
cd "$(dirname "$0")/../.."
out=build-fuzz
mkdir -p $out

"${PYTHON:-python3}" tests/fuzz/write_seeds.py $out/corpus $out/keys.dict
"${CLANG:-clang++}" -std=c++20 -O1 -gline-tables-only -Iinclude -Isrc -DROPEKIT_HAS_CONFIG_READER=1 \
  -fsanitize=fuzzer,address,undefined,float-cast-overflow -fno-sanitize-recover=all \
  tests/fuzz/config_fuzzer.cpp src/frequencies/*.cpp src/frequencies/config/*.cpp \
  src/api/boundary.cpp src/api/config.cpp src/api/rope.cpp src/core/rotation.cpp \
  -o $out/config_fuzzer
$out/config_fuzzer $out/corpus -dict=$out/keys.dict -artifact_prefix=$out/ \
  -max_total_time="${1:-600}" -max_len=4096 -timeout=20 -rss_limit_mb=1024
