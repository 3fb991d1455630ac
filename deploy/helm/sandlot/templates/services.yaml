apiVersion: v1
kind: Service
metadata: {{- include "sandlot.metadata" . | nindent 2 }}
spec:
  selector: {{- include "sandlot.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7460, appProtocol: grpc}
    - {name: http, port: 7461, appProtocol: http}
---
# Replicas forward calls to each other's pod addresses, to those that drain too. This tells a mesh of them.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-replicas
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sandlot.selector" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "sandlot.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7460, appProtocol: grpc}
