apiVersion: v1
kind: ConfigMap
metadata: {{- include "sandlot.metadata" . | nindent 2 }}
data:
  config.toml: {{ include "sandlot.config" . | toJson }}
