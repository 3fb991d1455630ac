version: v2
modules:
  - path: proto
    excludes: [proto/third_party]
    lint:
      use: [STANDARD, COMMENTS]
      except:
        # Enums are nested and unprefixed, so that JSON reads "decision": "ALLOW_ONCE".
        - ENUM_VALUE_PREFIX
        # Calls return the resource itself, as Google's AIPs ask.
        - RPC_REQUEST_RESPONSE_UNIQUE
        - RPC_RESPONSE_STANDARD_NAME
  # Google's annotations, under Apache-2.0, copied so that nothing needs the network.
  - path: proto/third_party
    lint:
      ignore: [proto/third_party]
