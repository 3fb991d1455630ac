apiVersion: v2
name: sandlot
description: Replicas of Sandlot on your PostgreSQL, with a pod for each sandbox
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"  # for sidecar containers and the sleep before a stop
