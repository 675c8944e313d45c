#!/bin/sh
# Create two tasks from a project's commits, then build, gate, pin and push them.
# Usage: forge.sh NEW_DIRECTORY IMAGE
# IMAGE is any local Docker image that has bash and git. The script needs no network.
set -eu
mkdir "$1"
cd "$1"
tools=$2
git() { command git -c user.name=Dev -c user.email=dev@example.invalid "$@"; }

# Create a project with two commits that each add a function. Each commit becomes a task.
git init -q -b main project
echo '# Helpers for words.' >project/words.sh
git -C project add -A
git -C project commit -qm "Start"
git -C project tag v1.0

cat >>project/words.sh <<'END'
slugify() {
  lowered=$(printf '%s' "$1" | tr 'A-Z' 'a-z')
  dashed=$(printf '%s' "$lowered" | tr -cs 'a-z0-9' '-')
  printf '%s\n' "$dashed" | sed 's/^-//; s/-$//'
}
END
git -C project commit -qam "Add slugify"

cat >>project/words.sh <<'END'
initials() {
  for each_word in $1; do
    printf '%s' "$each_word" | cut -c1 | tr -d '\n'
  done | tr 'a-z' 'A-Z' && printf '\n'
}
END
git -C project commit -qam "Add initials"

# Build one base image for both tasks. Its git history contains both solutions.
printf 'FROM %s\nCOPY project /workspace\nWORKDIR /workspace\n' "$tools" >Dockerfile
docker build -q --network none -t localhost/words:base . >/dev/null

# Write a task package. Its Dockerfile copies the tree of the commit's parent over the base image.
task() {
  name=$1 commit=$2 input=$3 expected=$4
  mkdir -p "tasks/$name/environment" "tasks/$name/solution" "tasks/$name/tests"
  git -C project archive "$commit^" >"tasks/$name/environment/tree.tar"
  git -C project diff "$commit^" "$commit" >"tasks/$name/solution/gold.patch"
  (
    cd "tasks/$name"
    printf 'version = "1.0"\n\n[environment]\nworkdir = "/workspace"\n' >task.toml
    echo "Add \`$name\` to words.sh, so that it turns \"$input\" into \"$expected\"." >instruction.md
    printf 'FROM localhost/words:base\nADD tree.tar /workspace\n' >environment/Dockerfile
    printf '#!/bin/bash\ngit apply /solution/gold.patch\n' >solution/solve.sh
    cat >tests/test.sh <<END
#!/bin/bash
. ./words.sh
if [ "\$($name '$input')" = '$expected' ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
END
  )
}
task slugify HEAD~1 'Hello, World!' hello-world
task initials HEAD 'portable network graphics' PNG

# Harbor runs the image that a compose file names, so `build` replaces this name with the stored image.
cat >tasks/initials/environment/docker-compose.yaml <<'END'
services:
  main:
    image: localhost/words:initials
    build: .
END

set -x
forgestore init
forgestore image add docker:localhost/words:base
forgestore add tasks -m "two functions"
forgestore build --network none
forgestore gate
forgestore pin words-v1 --require frozen,clean,gated
forgestore push ./remote
