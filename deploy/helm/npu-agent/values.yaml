image:
  repository: npu-agent
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Gives every node simulated chips: true, or a name from `npu-agent mock list`.
mock: false

# The agent's config.yaml; see docs/reference/settings.md. Mounts, ports and RBAC follow it.
#   volcano: true
#   inject: cdi
#   dra: true                     # Also makes the DeviceClasses; see docs/reference/dra.md.
#   hot-reset: true
#   evict-pods: true              # Also makes Leases, and grants eviction; see docs/reference/eviction.md.
#   host-health: true             # Also makes a Role in mindx-dl; see docs/reference/host-health.md.
#   pci: []                       # Rules for FPGAs and the like; see docs/reference/pci.md.
#   policy:
#     levels:
#       "80E01801": SeparateNPU   # Without quotes, Helm takes some codes for numbers.
settings: {}
# The text of the vendor's files by name, such as faultCode.json.
policyFiles: {}
# You keep the ConfigMap npu-agent yourself. Most features then get their RBAC and mounts. If it has
# dra, dynamic-vnpu, evict-limit, evict-pods, host-health, reset-when-busy or soft-share-dir, repeat
# those under `settings`.
externalSettings: false
# Mirrors the ConfigMaps of resumable training to the host. Always on with settings.volcano.
jobFiles: false
# Lets the agent keep the condition of pods with the readiness gate npu-agent.io/chips-healthy, which
# otherwise never become Ready. Always on with settings.evict-pods.
readinessGate: false

# Other values for some nodes, laid over the ones in this file; see docs/reference/pools.md.
#   inference:
#     nodeSelector: {accelerator: huawei-Ascend310P}
#     settings: {share-count: 4}
#   canary:
#     nodeSelector: {example.com/canary: "true"}
#     priority: 1                 # A node that matches several pools is in the highest.
#     settings: {hot-reset: true}
pools: {}
# The name of the objects. If empty it is npu-agent, or npu-agent-RELEASE where another release has that.
fullnameOverride: ""
# With dra, makes the DeviceClasses unless another release has.
deviceClasses: true

# Kubelet's --root-dir. Its device-plugins folder does not move with it: see settings.device-plugin-dir.
kubeletRoot: /var/lib/kubelet

tls:
  # A Secret with tls.crt and tls.key. The port then speaks only HTTPS.
  secretName: ""
  # Scrapers must show a certificate from an authority in that Secret's ca.crt.
  clientCertificates: false

# Confines each agent to its own node's objects: true, false, or auto for where the cluster can.
admissionPolicy: auto

monitoring:
  # These three need the Prometheus Operator. Choose one of the monitors.
  serviceMonitor: false
  podMonitor: false
  rules: false
  # For those three, so that your Prometheus selects them.
  labels: {}
  interval: 15s
  # Keeps the workload's `namespace` label, which otherwise becomes `exported_namespace`.
  honorLabels: false
  # Where you publish docs/alerts.md. Each alert's `runbook_url` is this, `#` and its name.
  runbookUrl: ""
  # The monitor's tlsConfig, with tls.secretName.
  tlsConfig: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false

# Runs `npu-agent cleanup` in place of the agent; see docs/reference/chart.md.
cleanup: false

nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
priorityClassName: system-node-critical
# A share, so that in a large cluster one broken node does not stop a rollout.
maxUnavailable: 10%
podLabels: {}
podAnnotations: {}
# Added to the agent's container and pod, in Kubernetes' own format.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
resources:
  requests:
    # Far above its use, since this is also its weight against jobs that keep every core busy.
    cpu: 100m
    memory: 32Mi
