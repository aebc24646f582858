#!/bin/sh
# Lints the SDKs, templates and bundled modules. Needs shellcheck, ruff, mypy, javac and dotnet on the PATH.
set -eu
cd "$(dirname "$0")"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

shellcheck -x -P sdk/shell lint.sh sdk/shell/*.sh templates/shell/*.sh bundled/*/*.sh
ruff check --no-cache .
ruff format --no-cache --check .

# One module at a time, because their parts have the same names.
for module in templates/* bundled/*; do
    if [ -f "$module/worker.py" ]; then
        mypy --cache-dir "$scratch/mypy" sdk/python/drover.py "$module"/*.py
    elif [ -f "$module/Worker.java" ]; then
        javac -Xlint:all -Werror --release 11 -encoding UTF-8 -d "$scratch/$module" \
            sdk/java/drover/*.java "$module"/*.java
    elif [ -f "$module/Worker.cs" ]; then
        mkdir -p "$scratch/$module"
        cp sdk/csharp/* "$module"/*.cs "$scratch/$module"
        dotnet build "$scratch/$module/module.csproj" -c Release -warnaserror --nologo -v quiet
    fi
done
