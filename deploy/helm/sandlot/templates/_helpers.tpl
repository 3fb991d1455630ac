{{- define "sandlot.selector" -}}
app.kubernetes.io/name: sandlot
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sandlot.metadata" -}}
name: {{ .Release.Name }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "sandlot.selector" . | nindent 2 }}
{{- end }}

{{- define "sandlot.sandboxNamespace" -}}
{{- $namespace := .Values.sandboxes.namespace | default (printf "%s-sandboxes" .Release.Name) }}
{{- if eq $namespace .Release.Namespace }}
{{- fail "sandboxes.namespace is the server's own, whose pods and secrets it would then reach. Name another." }}
{{- end }}
{{- $namespace | quote }}
{{- end }}

{{- define "sandlot.container" -}}
image: {{ required "Set image to the one that you built from deploy/Dockerfile." .Values.image | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "sandlot.config" -}}
{{- $service := printf "%s.%s" .Release.Name .Release.Namespace }}
{{- $names := list .Release.Name $service (printf "%s.svc" $service) (printf "%s.svc.%s" $service .Values.clusterDomain) -}}
{{ .Values.config }}

[replicas]
lease_seconds = {{ int .Values.leaseSeconds }}
drain_seconds = {{ int .Values.drainSeconds }}

[http]
allowed_hosts = {{ concat $names .Values.http.allowedHosts | toJson }}
allowed_origins = {{ toJson .Values.http.allowedOrigins }}

[sandboxes]
default = "kubernetes"
allowed = ["kubernetes"]  # an agent in the server's own pod could read its secrets
images.kubernetes = {{ required "Set sandboxes.image to the image that sandboxes run." .Values.sandboxes.image | toJson }}

[sandboxes.kubernetes]
namespace = {{ include "sandlot.sandboxNamespace" . }}
runtime_class = {{ toJson .Values.sandboxes.runtimeClass }}
storage_class = {{ toJson .Values.sandboxes.storageClass }}
image_pull_secrets = [{{ range .Values.imagePullSecrets }}{{ toJson .name }}, {{ end }}]
{{- end }}
