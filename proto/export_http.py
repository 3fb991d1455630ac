"""Writes what the HTTP front and the docs take from the protos."""

import re

import export_openapi
import export_reference
import export_routes
import export_service_config
from api_model import ROOT, Api
from google.protobuf.descriptor_pb2 import FileDescriptorSet

api = Api()
services = ", ".join(service.full_name for service in api.services)
envoy = (ROOT / "deploy/envoy.yaml").read_text()
for name, text in {
    "deploy/envoy.yaml": re.sub(r"(?m)^( +services:) \[.*\]$", rf"\1 [{services}]", envoy),
    "deploy/envoy/routes.lua": export_routes.render(api),
    "deploy/openapi.json": export_openapi.render(api),
    "deploy/service_config.json": export_service_config.render(api),
    "docs/api.md": export_reference.render(api),
}.items():
    path = ROOT / name
    if not path.exists() or path.read_text() != text:
        path.write_text(text)

# To the transcoder, WatchEvents returns bytes: see server/sandlot_server/rpc/lines.py.
descriptors = FileDescriptorSet.FromString((ROOT / "deploy/sandlot.binpb").read_bytes())
for method in (method for file in descriptors.file for it in file.service for method in it.method):
    if method.name == "WatchEvents":
        method.output_type = ".google.api.HttpBody"
(ROOT / "deploy/sandlot.binpb").write_bytes(descriptors.SerializeToString(deterministic=True))
