#!/bin/sh
# A real agent, a scripted model, no key. Usage: demo.sh [AGENT]
set -eu
agent=${1:-claude}
unset SANDLOT_ADDRESS SANDLOT_CONFIG
workspace=$(mktemp -d)
trap 'rm -rf "$workspace"' EXIT

# The scripted model does what the prompt's lines say, in place of thinking.
prompt='SAY I will make a file, if you let me.
RUN echo "Hello from Sandlot" | tee hello.txt
SAY I have made hello.txt.'

# The script above is harmless, so it may run unconfined on a machine that has nothing to confine it with.
if sandlot doctor | grep -q 'FAIL  *default'; then
    echo "== This machine has neither Landlock nor bubblewrap, so the demo uses the provider host"
    export SANDLOT_SANDBOX=host
fi

echo "== Installing $agent, unless it is installed"
sandlot agents install "$agent"

echo
echo "== sandlot run --agent $agent --endpoint scripted --yes --cwd $workspace '$prompt'"
sandlot run --agent "$agent" --endpoint scripted --yes --cwd "$workspace" "$prompt"

echo
echo "== cat $workspace/hello.txt"
cat "$workspace/hello.txt"
