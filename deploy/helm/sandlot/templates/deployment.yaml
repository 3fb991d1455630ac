{{- $secret := required "Set secretName to a Secret with SANDLOT_STORE, SANDLOT_TOKEN and SANDLOT_SECRETS_KEY." .Values.secretName }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "sandlot.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}  # one that drains always has another to hand over to
  selector:
    matchLabels: {{- include "sandlot.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "sandlot.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- $checksum := dict "checksum/config" (include "sandlot.config" . | sha256sum) }}
        {{- /* An Istio sidecar would exit 5 s into the drain. The second is for versions before 1.24. */}}
        {{- $outlast := printf "terminationDrainDuration: %ds" (add 5 .Values.drainSeconds 20) }}
        {{- $istio := dict "sidecar.istio.io/nativeSidecar" "true" "proxy.istio.io/config" $outlast }}
        {{- merge $checksum .Values.podAnnotations $istio | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      enableServiceLinks: false  # they would be SANDLOT_* variables
      # The sleep before the stop, the drain, and time to end what is left.
      terminationGracePeriodSeconds: {{ add 5 .Values.drainSeconds 25 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "sandlot.selector" . | nindent 14 }}

      initContainers:
        # A sidecar of this kind is stopped after the server, so streams last through the drain.
        - name: envoy
          restartPolicy: Always
          {{- include "sandlot.container" . | nindent 10 }}
          args: [gateway, "--http=0.0.0.0:7461", "--upstream=127.0.0.1:7460", --config=/etc/sandlot/config.toml]
          ports: [{name: http, containerPort: 7461}]
          readinessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, timeoutSeconds: 3}
          resources: {{ toJson .Values.resources.envoy }}
          volumeMounts:
            - {name: config, mountPath: /etc/sandlot, readOnly: true}
            - {name: envoy-tmp, mountPath: /tmp}

      containers:
        - name: server
          {{- include "sandlot.container" . | nindent 10 }}
          args:
            - serve
            - --listen=0.0.0.0:7460
            - --advertise=$(POD_IP):7460
            - --http=off
            - --config=/etc/sandlot/config.toml
          envFrom: [{secretRef: {name: {{ quote $secret }}}}]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports: [{name: grpc, containerPort: 7460}]
          startupProbe: {grpc: {port: 7460, service: liveness}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {grpc: {port: 7460, service: liveness}, periodSeconds: 10, timeoutSeconds: 10}
          readinessProbe: {grpc: {port: 7460}, periodSeconds: 2, timeoutSeconds: 3}
          lifecycle:
            preStop: {sleep: {seconds: 5}}  # until balancers have heard that it is going
          resources: {{ toJson .Values.resources.server }}
          volumeMounts:
            - {name: config, mountPath: /etc/sandlot, readOnly: true}
            - {name: data, mountPath: /var/lib/sandlot}
            - {name: tmp, mountPath: /tmp}

      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}}}
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: envoy-tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "sandlot.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "sandlot.selector" . | nindent 6 }}
