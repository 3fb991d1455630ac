# Required: the image that you built from deploy/Dockerfile.
image: ""
imagePullSecrets: []  # sandboxes' pods get them too, so put a copy of each in their namespace

# Required: a Secret of yours whose keys become the server's variables. It must have SANDLOT_STORE,
# SANDLOT_TOKEN and SANDLOT_SECRETS_KEY, and may have model keys such as ANTHROPIC_API_KEY.
secretName: ""

replicas: 2
maxUnavailable: 1  # during a voluntary disruption, such as a node's drain
leaseSeconds: 6
drainSeconds: 300

sandboxes:
  # Required: what a sandbox runs unless it names an image.
  image: ""
  # Apart from the server's, since the server may exec in every pod there. Default: RELEASE-sandboxes.
  namespace: ""
  createNamespace: true
  runtimeClass: ""  # such as gvisor or kata
  storageClass: ""

http:
  allowedHosts: []  # besides the Service's names
  allowedOrigins: []

# More of the config file, as TOML: [limits], [endpoints.NAME], [retention] and so on.
config: ""

resources:
  server:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  envoy:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 512Mi}

clusterDomain: cluster.local
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
