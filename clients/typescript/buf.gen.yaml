# Run from the repository's root, by `make generate-web`.
version: v2
clean: true
inputs:
  - directory: .
    paths: [proto/sandlot, proto/third_party/google/rpc]
plugins:
  - local: clients/node_modules/.bin/protoc-gen-es
    out: clients/typescript/src/gen
    include_imports: true
    opt: [target=ts, import_extension=js]
