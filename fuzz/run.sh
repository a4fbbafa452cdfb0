#!/usr/bin/env bash
# Usage: run.sh SECONDS [PARSER...]. Fuzzes each parser for that long, and stops at the first fault.
set -euo pipefail
cd "$(dirname "$0")"
seconds=$1
shift
(($#)) || set -- $(ls seeds)
export SCRATCH=$(mktemp -d)
trap 'rm -rf "$SCRATCH"' EXIT
# The crates are fuzzed with the versions that berth is built with.
cp ../Cargo.lock .

for parser; do
    mkdir -p "corpus/$parser"
    count=0
    # Each line is one seed, with printf's escapes.
    while IFS= read -r seed; do printf %b "$seed" >"corpus/$parser/seed-$((count += 1))"; done <"seeds/$parser"
    echo "$parser"
    # The parsers hold no `unsafe`, so they need no sanitizer, and stable Rust will do.
    PARSER=$parser cargo fuzz run --release --sanitizer none --fuzz-dir . parsers "corpus/$parser" -- \
        -max_total_time="$seconds" -max_len=4096 -timeout=10 -rss_limit_mb=1024 -verbosity=0 -print_final_stats=1
done
