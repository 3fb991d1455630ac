PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
STUBS := clients/python/sandlot/v1
SYNC_CLIENT := clients/python/sandlot/_sync
NODE_BIN := clients/node_modules/.bin
NODE_READY := clients/node_modules/.ready
TS_STUBS := clients/typescript/src/gen
INSPECTOR := server/sandlot_server/gateway/ui
FAST_TESTS := tests/sessions/machine $(addprefix tests/sessions/test_,policy.py shell.py transcript_checker.py)
FAST_TESTS += $(addprefix tests/agents/test_,fuzz.py json_lines.py json_rpc.py mapping.py)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo bench test test-fast test-system test-agentos soak lint lint-web generate generate-go generate-web check-generated audit lock clean

setup: $(READY)

$(BIN)/sandlot: ## The product alone, without the extras and the tools
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable .

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt --editable .
	touch $@

$(NODE_READY): clients/package-lock.json
	cd clients && npm ci --silent
	touch $@

demo: $(BIN)/sandlot ## A real agent on the scripted model, with no key; AGENT=codex picks another
	@examples/demo.sh $(AGENT)

test-fast: $(READY) ## In under 30 seconds: what needs no agent
	$(BIN)/pytest $(FAST_TESTS)

test: $(READY) $(NODE_READY) ## With no root: real agents and real Envoy included
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

test-system: $(READY) $(NODE_READY) ## What needs the system's programs, naming any that is missing, and the slow tests
	$(BIN)/pytest -m 'system or slow' --numprocesses 3 --dist loadgroup

test-agentos: $(READY) ## The real agentOS, which it installs beside the agents (1.2 GB); not part of CI
	npm install --silent --ignore-scripts --no-audit --no-fund @rivet-dev/agentos-core@0.2.21 \
		--prefix "$$($(BIN)/python -c 'from sandlot._locations import agents_dir; print(agents_dir())')/agentos"
	$(BIN)/pytest -m agentos tests/agentos

bench: $(READY) ## Against sandbox-agent; ROWS="burst latency" picks some
	GRPC_VERBOSITY=ERROR $(BIN)/python -m tests.bench $(ROWS)

soak: $(READY) ## 100 rounds of kill -9 under load, and 100,000 simulated crashes; ROUNDS= and SEED= change it
	$(BIN)/python -m tests.faults.soak $(or $(ROUNDS),100) $(or $(SEED),1)
	$(BIN)/python -m tests.sessions.machine.chaos 100000 $(or $(SEED),1)

lint: $(READY) check-generated lint-web
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code --path proto/sandlot

lint-web: $(NODE_READY)
	cd clients && node_modules/.bin/biome check --error-on-warnings
	$(NODE_BIN)/tsc --project clients/typescript --noEmit
	$(NODE_BIN)/tsc --project clients/inspector

generate: $(READY) ## Rewrites all that is made from the protos, and the blocking client
	$(BIN)/buf format --write --path proto/sandlot
	$(BIN)/python -m grpc_tools.protoc -I proto -I proto/third_party \
		--python_out=clients/python --mypy_out=quiet:clients/python proto/sandlot/v1/*.proto
	$(BIN)/python -m grpc_tools.protoc -I proto -I proto/third_party \
		--grpc_python_out=clients/python --mypy_grpc_out=quiet:clients/python proto/sandlot/v1/*_service.proto
	$(BIN)/python proto/export_names.py > $(STUBS)/__init__.py
	$(BIN)/buf build --as-file-descriptor-set --exclude-source-info --output deploy/sandlot.binpb
	$(BIN)/python proto/export_http.py
	$(BIN)/python docs/export_agents.py
	$(BIN)/python clients/python/derive_sync.py
	$(BIN)/ruff check --quiet --select C416,I,F401,UP028 --fix --unsafe-fixes $(SYNC_CLIENT)
	$(BIN)/ruff format --quiet $(SYNC_CLIENT)

generate-go: $(READY) ## Needs protoc-gen-go and protoc-gen-go-grpc
	$(BIN)/buf generate --template clients/go/buf.gen.yaml

generate-web: $(READY) $(NODE_READY) ## Rewrites the TypeScript stubs and the Inspector's bundle
	$(BIN)/buf generate --template clients/typescript/buf.gen.yaml
	cd $(TS_STUBS) && for file in sandlot/v1/*.ts; do echo "export * from \"./$${file%.ts}.js\";"; done \
		| LC_ALL=C sort > index.ts
	$(NODE_BIN)/vite build clients/inspector --logLevel warn

GENERATED := $(STUBS) $(SYNC_CLIENT) deploy/sandlot.binpb deploy/openapi.json deploy/envoy/routes.lua docs/api.md docs/agents.md
GENERATED += deploy/service_config.json $(TS_STUBS) $(INSPECTOR)

check-generated: generate generate-web
	@test -z "$$(git status --porcelain -- $(GENERATED) | grep -v '^[AM] ')" || \
		{ git status --short -- $(GENERATED); echo 'Generated files are stale: run `make generate generate-web` and commit.'; exit 1; }

audit: $(READY) ## Known vulnerabilities in the pinned dependencies; needs the internet
	$(BIN)/pip-audit --strict --requirement requirements-dev.txt --no-deps --disable-pip
	cd clients && npm audit

lock: ## Pins the development dependencies anew; needs uv
	uv pip compile --quiet pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements-dev.txt

clean:
	rm -rf .venv clients/node_modules dist .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache
