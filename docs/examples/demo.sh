#!/bin/sh
# Add the example tasks, pin and push a bench, then check it out and verify it in a second store.
# Usage: demo.sh NEW_DIRECTORY. forgestore must be on the PATH.
set -eu
pool=$(cd "$(dirname "$0")/pool" && pwd)
mkdir -p "$1/author" "$1/trainer"
cd "$1/author"
unset FORGESTORE_STORE

run() { printf '\n$ %s\n' "$*"; "$@"; }

run forgestore init
run forgestore add "$pool" -m "first tasks" --campaign examples
run forgestore retire --where metadata.difficulty=easy -m "every model solves it"
run forgestore pin train-v1
run forgestore log
run forgestore push ../remote

run cd ../trainer
run forgestore clone ../remote
run forgestore ls train-v1
run forgestore checkout train-v1 bench
run forgestore verify bench
run diff -r "$pool/slugify" bench/tasks/slugify
echo "The checkout equals its source."
