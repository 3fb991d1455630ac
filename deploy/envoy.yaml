# Sandlot's HTTP front: JSON, server-sent events, gRPC-Web and gRPC on one port. See docs/http.md.
# `sandlot serve` fills in this very file. To run it yourself, start Envoy in this folder:
#
#   sandlot serve --http off &
#   envoy --config-path envoy.yaml --disable-hot-restart
#
# What you may want to change is marked SETTING.
static_resources:
  listeners:
    - name: http
      # SETTING: where to listen. For TLS, give the filter chain a transport_socket.
      address: {socket_address: {address: 127.0.0.1, port_value: 7461}}
      enable_reuse_port: false  # or a second Envoy would quietly share the port
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: sandlot
                request_headers_timeout: 30s
                stream_idle_timeout: 0s  # a watch may be quiet for as long as it likes
                http2_protocol_options: &flow_control
                  # Streams that nobody reads must not use up the window that they share with the others.
                  max_concurrent_streams: 1024
                  initial_stream_window_size: 1048576
                  initial_connection_window_size: 2147483647

                route_config:
                  max_direct_response_body_size_bytes: 16777216
                  response_headers_to_add:
                    - header: {key: x-content-type-options, value: nosniff}
                      append_action: OVERWRITE_IF_EXISTS_OR_ADD
                    # A stored HTML file must not run as a page of this origin.
                    - header: {key: content-security-policy, value: "sandbox; default-src 'none'"}
                      append_action: ADD_IF_ABSENT
                  virtual_hosts:
                    - name: sandlot
                      domains: ["*"]
                      typed_per_filter_config:
                        cors:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.CorsPolicy
                          # The guard has refused every origin that is not allowed.
                          allow_origin_string_match: [{safe_regex: {regex: ".*"}}]
                          allow_methods: GET, POST, PUT, PATCH, DELETE
                          allow_headers: >-
                            authorization, content-type, last-event-id, sandlot-project, grpc-timeout, x-grpc-web,
                            x-user-agent, traceparent, tracestate
                          expose_headers: grpc-status, grpc-message, grpc-status-details-bin
                          max_age: "600"
                      routes:
                        - name: openapi
                          match: {path: /openapi.json}
                          direct_response: {status: 200, body: {filename: openapi.json}}
                          response_headers_to_add:
                            - header: {key: content-type, value: application/json}
                              append_action: OVERWRITE_IF_EXISTS_OR_ADD
                          typed_per_filter_config:
                            json: &skip {"@type": type.googleapis.com/envoy.config.route.v3.FilterConfig, disabled: true}
                            transcoder: *skip
                          metadata: &access
                            filter_metadata:
                              guard:
                                # SETTING: the names that this server is called by, in lower case: NAME,
                                # NAME:PORT, *.DOMAIN or *.
                                hosts: [localhost, 127.0.0.1, "[::1]"]
                                # SETTING: the pages that may call it besides its own, as https://HOST[:PORT].
                                origins: []
                        - name: api
                          match: {prefix: /}
                          route: {cluster: sandlot, timeout: 0s}
                          # SETTING: the largest JSON body: limits.max_request_bytes in base64, and 64 KiB more.
                          request_body_buffer_limit: 44804778
                          metadata: *access

                http_filters:
                  - name: guard
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code: {filename: envoy/guard.lua}
                  - name: cors
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.Cors}
                  - name: grpc_web
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.grpc_web.v3.GrpcWeb}
                  - name: json
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code: {filename: envoy/json.lua}
                  - name: transcoder
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.grpc_json_transcoder.v3.GrpcJsonTranscoder
                      proto_descriptor: sandlot.binpb
                      # `make generate` writes the next line.
                      services: [sandlot.v1.AgentService, sandlot.v1.EnvironmentService, sandlot.v1.ProjectService, sandlot.v1.SandboxService]
                      max_response_body_size: 67108864  # 4 MiB of protobuf can be many times that as JSON
                      convert_grpc_status: true
                      query_param_unescape_plus: true
                      url_unescape_spec: ALL_CHARACTERS
                      request_validation_options: {reject_unknown_method: true, reject_unknown_query_parameters: true}
                      print_options: {stream_newline_delimited: true, always_print_primitive_fields: true}
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                      suppress_envoy_headers: true

                # Envoy's own refusals, in the shape of the server's errors.
                local_reply_config:
                  mappers:
                    - filter:  # gRPC and gRPC-Web callers get a status, whose message is plain text
                        and_filter:
                          filters:
                            - header_filter: {header: {name: content-type, string_match: {prefix: application/grpc}}}
                            - header_filter: {header: {name: x-envoy-original-path, present_match: false}}
                    - filter:  # from envoy/fields.lua
                        metadata_filter:
                          matcher: {filter: refusal, path: [{key: reason}], value: {present_match: true}}
                          match_if_key_not_found: false
                      body_format_override:
                        json_format:
                          code: 3
                          message: "%LOCAL_REPLY_BODY%"
                          details:
                            - "@type": &info type.googleapis.com/google.rpc.ErrorInfo
                              domain: &domain sandlot.dev
                              reason: "%DYNAMIC_METADATA(refusal:reason)%"
                    - filter: {status_code_filter: {comparison: {op: EQ, value: {default_value: 400, runtime_key: unused}}}}
                      body_format_override:
                        json_format:
                          code: 3
                          message: "The request is malformed: %LOCAL_REPLY_BODY% (see /openapi.json)"
                          details: [{"@type": *info, domain: *domain, reason: MALFORMED_REQUEST}]
                    - filter: {status_code_filter: {comparison: {op: EQ, value: {default_value: 403, runtime_key: unused}}}}
                      body_format_override:
                        json_format:
                          code: 7
                          message: "%LOCAL_REPLY_BODY%"
                          details: [{"@type": *info, domain: *domain, reason: FOREIGN_HOST_OR_ORIGIN}]
                    - filter: {status_code_filter: {comparison: {op: EQ, value: {default_value: 404, runtime_key: unused}}}}
                      body_format_override:
                        json_format:
                          code: 5
                          message: There is no such path. /openapi.json lists them all.
                          details: [{"@type": *info, domain: *domain, reason: UNKNOWN_PATH}]
                    - filter: {status_code_filter: {comparison: {op: EQ, value: {default_value: 405, runtime_key: unused}}}}
                      body_format_override:
                        json_format:
                          code: 12
                          message: "%LOCAL_REPLY_BODY%"
                          details: [{"@type": *info, domain: *domain, reason: WRONG_METHOD}]
                    - filter: {status_code_filter: {comparison: {op: EQ, value: {default_value: 413, runtime_key: unused}}}}
                      body_format_override:
                        json_format:
                          code: 8
                          message: The request is too large. Send less, or raise limits.max_request_bytes.
                          details: [{"@type": *info, domain: *domain, reason: REQUEST_TOO_LARGE}]
                    - filter: {status_code_filter: {comparison: {op: EQ, value: {default_value: 503, runtime_key: unused}}}}
                      body_format_override:
                        json_format:
                          code: 14
                          message: "The Sandlot server is not serving: %LOCAL_REPLY_BODY%. Try again."
                          details: [{"@type": *info, domain: *domain, reason: SERVER_UNAVAILABLE}]
                    - filter: {status_code_filter: {comparison: {op: GE, value: {default_value: 400, runtime_key: unused}}}}
                      body_format_override:
                        json_format:
                          code: 2
                          message: "The HTTP front could not serve the call: %RESPONSE_CODE_DETAILS%"
                          details: [{"@type": *info, domain: *domain, reason: GATEWAY_ERROR}]

  clusters:
    - name: sandlot
      load_assignment:
        cluster_name: sandlot
        endpoints:
          - lb_endpoints:
              # SETTING: the gRPC server. For a DNS name, also give the cluster `type: STRICT_DNS`.
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 7460}}}
      # The server has limits of its own, with clearer errors. Envoy's would refuse the 1,025th stream.
      circuit_breakers: {thresholds: [{max_requests: 1000000, max_pending_requests: 1000000}]}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: *flow_control}

overload_manager:
  resource_monitors:
    - name: envoy.resource_monitors.global_downstream_max_connections
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig
        max_active_downstream_connections: 100000
