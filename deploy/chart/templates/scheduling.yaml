{{- with .Values.scheduling }}{{ if .enabled }}
{{- if $.Values.masqueradeOnly }}{{ fail "scheduling.enabled cannot go with masqueradeOnly: no node would offer berth.dev/ip, so no pod could be scheduled" }}{{ end }}
apiVersion: admissionregistration.k8s.io/{{ include "berth.schedulingVersion" $ }}
kind: MutatingAdmissionPolicy
{{ include "berth.metadata" "berth-address-request" }}
spec:
  # A pod without the request still runs, and its agent takes its address off the node's capacity.
  failurePolicy: Ignore
  # A later webhook may add the first container.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    {{- include "berth.matchDefaults" $ | nindent 4 }}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
        scope: "*"
  matchConditions:
    - name: on-the-pod-network
      expression: "!object.spec.?hostNetwork.orValue(false)"
    - name: not-a-mirror
      expression: "!object.metadata.?annotations['kubernetes.io/config.mirror'].hasValue()"
    - name: not-for-windows
      expression: >-
        object.spec.?os.name.orValue('') != 'windows' &&
        object.spec.?nodeSelector['kubernetes.io/os'].orValue('') != 'windows'
    - name: names-no-claim-or-class
      expression: >-
        ['berth.dev/claim', 'berth.dev/class', 'k8s.ovn.org/primary-udn-ipamclaim'].all(key,
          !object.metadata.?annotations[key].orValue('').matches(r'[^,\s]')) &&
        !object.metadata.?annotations['v1.multus-cni.io/default-network'].orValue('')
          .matches(r'"ipam-claim-reference"\s*:\s*"[^"]')
    - name: does-not-ask-yet
      expression: >-
        object.spec.?containers.orValue([]).size() > 0 &&
        (object.spec.containers + object.spec.?initContainers.orValue([])).all(container,
          !container.?resources.limits['berth.dev/ip'].hasValue() &&
          !container.?resources.requests['berth.dev/ip'].hasValue())
  variables:
    # The namespace's default class. A pod opts out with an empty berth.dev/class, or by asking for a block's address.
    - name: class
      expression: >-
        ['berth.dev/class', 'berth.dev/ips'].exists(key, object.metadata.?annotations[key].hasValue()) ? '' :
        dyn(namespaceObject).metadata.?annotations['berth.dev/default-class'].orValue('')
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          variables.class.matches(r'[^,\s]') ?
          Object{metadata: Object.metadata{annotations: {'berth.dev/class': string(variables.class)}}} :
          Object{spec: Object.spec{containers: [Object.spec.containers{
            name: object.spec.containers[0].name,
            resources: Object.spec.containers.resources{
              requests: {'berth.dev/ip': '1'},
              limits: {'berth.dev/ip': '1'}
            }
          }]}}
---
apiVersion: admissionregistration.k8s.io/{{ include "berth.schedulingVersion" $ }}
kind: MutatingAdmissionPolicyBinding
{{ include "berth.metadata" "berth-address-request" }}
spec:
  policyName: berth-address-request
  {{- if or .namespaceSelector .objectSelector }}
  matchResources: {{- pick . "namespaceSelector" "objectSelector" | toYaml | nindent 4 }}
  {{- end }}
{{- end }}{{ end }}
