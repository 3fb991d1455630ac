version: v2
clean: true
inputs:
  - directory: .
    paths: [proto/sandlot]
plugins:
  - local: protoc-gen-go
    out: clients/go/sandlotv1
    opt: module=sandlot.dev/go/sandlotv1
  - local: protoc-gen-go-grpc
    out: clients/go/sandlotv1
    opt: module=sandlot.dev/go/sandlotv1
