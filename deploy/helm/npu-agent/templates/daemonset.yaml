{{- range include "npu-agent.pools" . | fromJsonArray }}
{{- $on := include "npu-agent.features" . | fromYaml }}
{{- $settings := .Values.settings }}
{{- $tls := .Values.tls }}
{{- $driver := not (or .Values.mock .Values.cleanup) }}
{{- $state := dig "state-dir" "/var/lib/npu-agent" $settings }}
{{- $plugins := dig "device-plugin-dir" "/var/lib/kubelet/device-plugins" $settings }}
{{- $jobs := dig "job-files-root" "/user" $settings | clean }}
{{- $cdi := dig "cdi-dir" "/var/run/cdi" $settings }}
{{- $vnpus := and $driver (dig "dynamic-vnpu" false $settings) }}
{{- $shares := dig "soft-share-dir" "" $settings }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $tls.secretName) }}
{{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" (include "npu-agent.port" .) "prometheus.io/scheme" (lower $scheme) }}
{{- /* Policy is read again while the agent runs. A change to the rest needs a restart. */}}
{{- $readOnce := merge (omit $settings "policy") (pick .Values.policyFiles "metricConfiguration.json") }}
{{- if $readOnce }}
{{- $_ := set $annotations "npu-agent.io/settings" (toJson $readOnce | sha256sum) }}
{{- end }}
{{- $placement := set (pick .Values "nodeSelector" "tolerations" "imagePullSecrets") "affinity" (include "npu-agent.affinity" . | fromJson) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "npu-agent.metadata" . | nindent 2 }}
    {{- include "npu-agent.poolLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ .name }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # No maxSurge: a second agent would only wait for the first one's lock, and 1.20 refuses the field.
      maxUnavailable: {{ ternary "100%" .Values.maxUnavailable .Values.cleanup }}
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/name" .name) (include "npu-agent.poolLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict) .Values.podAnnotations $annotations | toYaml | nindent 8 }}
    spec:
      priorityClassName: {{ .Values.priorityClassName | quote }}
      serviceAccountName: {{ .name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ ternary 1 10 .Values.cleanup }}
      {{- if $driver }}
      # The driver names a chip's processes by their host PIDs.
      hostPID: true
      {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" "imagePullSecrets" }}
      {{- with get $placement $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: npu-agent
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -ec
            {{- if .Values.cleanup }}
            # Again and again, since kubelet writes the resource back for 5 minutes.
            - |
              until npu-agent cleanup; do sleep 5; done
              touch /run/clean
              while sleep 30; do npu-agent cleanup || true; done
            {{- else if .Values.mock }}
            # The state is the pod's own, so take the lock on the node's too. It keeps two agents from both serving.
            - |
              if command -v flock >/dev/null; then
                exec 9</run/node-state
                flock -n 9 || { echo "waiting for another agent on this node to stop"; flock 9; }
                rm -f /run/node-state/holder
              fi
              [ -e "$NPU_AGENT_MOCK_DIR/machine.yaml" ] || npu-agent mock create {{ if kindIs "string" .Values.mock }}{{ .Values.mock }}{{ end }}
              exec npu-agent run
            {{- else }}
            # The driver and UMDK read files of their own from two folders. Mounts would make them on every host.
            # A reset opens custom_process.cfg for writing, and fails on the read-only one under /host.
            # It looks in /host-etc first, and an empty file there names no process for it to kill.
            - |
              mkdir -p /usr/local /usr/lib64 /host-etc
              [ -e /usr/local/Ascend ] || ln -s /host/usr/local/Ascend /usr/local/
              [ -e /usr/lib64/urma ] || ln -s /host/usr/lib64/urma /usr/lib64/
              [ -e /host-etc/custom_process.cfg ] || touch /host-etc/custom_process.cfg
              exec npu-agent run
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- if $driver }}
            - name: NPU_AGENT_HOST_ROOT
              value: /host
            {{- end }}
            {{- if .Values.mock }}
            - name: NPU_AGENT_BACKEND
              value: mock
            - name: NPU_AGENT_MOCK_DIR
              value: /mock
            {{- end }}
            {{- if $on.slots }}
            - name: NPU_AGENT_EVICT_SLOTS
              value: {{ printf "%s/%s" .Release.Namespace (include "npu-agent.slotSet" .) | quote }}
            {{- end }}
            {{- if $tls.secretName }}
            - name: NPU_AGENT_TLS_CERT_FILE
              value: /etc/npu-agent-tls/tls.crt
            - name: NPU_AGENT_TLS_KEY_FILE
              value: /etc/npu-agent-tls/tls.key
            {{- end }}
            {{- if $tls.clientCertificates }}
            - name: NPU_AGENT_TLS_CLIENT_CA_FILE
              value: /etc/npu-agent-tls/ca.crt
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          securityContext:
            {{- if $driver }}
            # Otherwise the driver would claim the chips for this container and lock workloads out.
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            {{- end }}
          # The default is under /dev, which may be the host's here.
          terminationMessagePath: /run/termination-log
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          {{- if .Values.cleanup }}
          readinessProbe:
            exec:
              command: [test, -e, /run/clean]
            periodSeconds: 2
          {{- else }}
          ports:
            - name: http
              containerPort: {{ include "npu-agent.port" . }}
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
              scheme: {{ $scheme }}
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
              scheme: {{ $scheme }}
            periodSeconds: 2
            timeoutSeconds: 5
          {{- end }}
          volumeMounts:
            {{- if $driver }}
            - name: host
              mountPath: /host
              readOnly: true
              mountPropagation: HostToContainer
            # A container's own /dev is a copy made at its start, without chips that come up later.
            - name: dev
              mountPath: /dev
            {{- end }}
            - name: state
              mountPath: {{ $state }}
            - name: settings
              mountPath: /etc/npu-agent
              readOnly: true
            - name: device-plugins
              mountPath: {{ $plugins }}
            - name: pod-resources
              mountPath: /var/lib/kubelet/pod-resources
              readOnly: true
            {{- if $on.dra }}
            - name: plugins-registry
              mountPath: /var/lib/kubelet/plugins_registry
            {{- end }}
            {{- if $vnpus }}
            # The driver records each vNPU there, and fails to make one that it cannot record.
            - name: vnpu-record
              mountPath: /etc/vnpu.cfg
            - name: vnpu-lock
              mountPath: /run/vnpu_cfg_lock
            {{- end }}
            {{- if $shares }}
            - name: soft-shares
              mountPath: {{ $shares }}
            {{- end }}
            {{- if $on.jobFiles }}
            - name: reset-files
              mountPath: {{ $jobs }}/restore/reset
            - name: trace-files
              mountPath: {{ $jobs }}/cluster-info/datatrace-config
            {{- end }}
            {{- if $on.cdi }}
            - name: cdi
              mountPath: {{ $cdi }}
            {{- end }}
            {{- if .Values.mock }}
            - name: mock
              mountPath: /mock
            - name: node-state
              mountPath: /run/node-state
            {{- end }}
            {{- if $tls.secretName }}
            - name: tls
              mountPath: /etc/npu-agent-tls
              readOnly: true
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- if $driver }}
        - name: host
          hostPath:
            path: /
        - name: dev
          hostPath:
            path: /dev
        {{- end }}
        - name: state
          {{- if .Values.mock }}
          # What befalls a simulated chip must not outlast it.
          emptyDir: {}
          {{- else }}
          hostPath:
            path: {{ $state }}
            type: DirectoryOrCreate
          {{- end }}
        # Its keys are file names: config.yaml, faultCode.json and so on.
        - name: settings
          configMap:
            name: {{ .name }}
            {{- /* A pool whose ConfigMap the operator has yet to write must not start with no settings. */}}
            optional: {{ not (and .selector .Values.externalSettings) }}
        - name: device-plugins
          hostPath:
            path: {{ $plugins }}
            type: Directory
        - name: pod-resources
          hostPath:
            path: {{ clean .Values.kubeletRoot }}/pod-resources
        {{- if $on.dra }}
        - name: plugins-registry
          hostPath:
            path: {{ clean .Values.kubeletRoot }}/plugins_registry
        {{- end }}
        {{- if $vnpus }}
        # Not File, which would keep the pod from starting on a node without the driver.
        - name: vnpu-record
          hostPath:
            path: /etc/vnpu.cfg
            type: FileOrCreate
        - name: vnpu-lock
          hostPath:
            path: /run/vnpu_cfg_lock
            type: DirectoryOrCreate
        {{- end }}
        {{- if $shares }}
        - name: soft-shares
          hostPath:
            path: {{ $shares }}
            type: DirectoryOrCreate
        {{- end }}
        {{- if $on.jobFiles }}
        - name: reset-files
          hostPath:
            path: {{ $jobs }}/restore/reset
            type: DirectoryOrCreate
        - name: trace-files
          hostPath:
            path: {{ $jobs }}/cluster-info/datatrace-config
            type: DirectoryOrCreate
        {{- end }}
        {{- if $on.cdi }}
        - name: cdi
          hostPath:
            path: {{ $cdi }}
            type: DirectoryOrCreate
        {{- end }}
        {{- if .Values.mock }}
        - name: mock
          emptyDir: {}
        - name: node-state
          hostPath:
            path: {{ $state }}
            type: DirectoryOrCreate
        {{- end }}
        {{- if $tls.secretName }}
        - name: tls
          secret:
            secretName: {{ $tls.secretName | quote }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
