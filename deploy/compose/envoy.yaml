# Spreads calls over the replicas one by one, with no stickiness. It passes gRPC, JSON and the Inspector
# through to each replica's own HTTP front.
static_resources:
  listeners:
    - name: http
      address: {socket_address: {address: 0.0.0.0, port_value: 7461}}
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: sandlot
                stream_idle_timeout: 0s  # a watch may be quiet for as long as it likes
                http2_protocol_options: &flow_control
                  # Streams that nobody reads must not use up the window that they share with the others.
                  max_concurrent_streams: 1024
                  initial_stream_window_size: 1048576
                  initial_connection_window_size: 2147483647
                route_config:
                  virtual_hosts:
                    - name: sandlot
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route:
                            cluster: replicas
                            timeout: 0s
                            # Only calls that reached no replica, so it is safe for every method.
                            retry_policy: {retry_on: "connect-failure,refused-stream", num_retries: 2}
                http_filters:
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                      suppress_envoy_headers: true

  clusters:
    - name: replicas
      type: STRICT_DNS
      dns_lookup_family: V4_ONLY
      lb_policy: ROUND_ROBIN
      common_lb_config: {healthy_panic_threshold: {value: 0}}  # never send to one that drains
      load_assignment:
        cluster_name: replicas
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: replica-1, port_value: 7461}}}
              - endpoint: {address: {socket_address: {address: replica-2, port_value: 7461}}}
      health_checks:
        - grpc_health_check: {authority: localhost}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 3s
          unhealthy_threshold: 1
          healthy_threshold: 1
      circuit_breakers: {thresholds: [{max_requests: 1000000, max_pending_requests: 1000000}]}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: *flow_control}
