# sandlot eval examples/eval/suite.yaml --html report.html
# Needs no key: the agents are real, and the model follows model.script.
name: Small repairs
config: sandlot.toml

session:
  endpoint: demo
  permission_policy: { default_action: allow }

targets:
  claude: { agent: claude, model: claude-sonnet-5-5 }
  codex: { agent: codex, model: gpt-6.1-sol }

cases:
  - name: fixes the typo
    workspace: greeter
    prompt: greet.sh has a typo. Fix it.
    expect:
      - command: test "$(sh greet.sh Ada)" = "Hello, Ada"
      - contains: typo
      - python: checks.py:adds_no_files

  - name: counts the lines
    files: { names.txt: "Ada\nGrace\n" }
    prompt: How many names are in names.txt? Answer in JSON.
    expect:
      - schema: { type: object, required: [count], properties: { count: { const: 2 } } }
