# The fields of a RayJob that our manifest may use, with the types that KubeRay gives them. Any other is refused.
# Source: rayjob_types.go and raycluster_types.go in ray-operator/apis/ray/v1 of ray-project/kuberay, from which
# its CRD is generated, at the commits 0057210 and 017710c. The rule for the name is from the operator's validation.
# The test adds Kubernetes' own schemas as $defs.
type: object
additionalProperties: false
required: [apiVersion, kind, metadata, spec]
properties:
  apiVersion: {const: ray.io/v1}
  kind: {const: RayJob}
  metadata:
    $ref: "#/$defs/io.k8s.apimachinery.pkg.apis.meta.v1.ObjectMeta"
    required: [name]
    properties:
      name: {pattern: "^[a-z]([-a-z0-9]*[a-z0-9])?$"}
  spec:
    type: object
    additionalProperties: false
    required: [rayClusterSpec]
    properties:
      entrypoint: {type: string}
      backoffLimit: &count {type: integer, minimum: 0}
      activeDeadlineSeconds: {type: integer, minimum: 1}
      shutdownAfterJobFinishes: {type: boolean}
      submitterPodTemplate: &pod {$ref: "#/$defs/io.k8s.api.core.v1.PodTemplateSpec"}
      rayClusterSpec:
        type: object
        additionalProperties: false
        required: [headGroupSpec]
        properties:
          rayVersion: {type: string}
          authOptions:
            type: object
            additionalProperties: false
            properties:
              mode: {enum: [disabled, token]}
          headGroupSpec:
            type: object
            additionalProperties: false
            required: [template]
            properties:
              rayStartParams: &texts {type: object, additionalProperties: {type: string}}
              template: *pod
          workerGroupSpecs:
            type: array
            items:
              type: object
              additionalProperties: false
              required: [groupName, minReplicas, maxReplicas, template]
              properties:
                groupName: {type: string}
                replicas: *count
                minReplicas: *count
                maxReplicas: *count
                rayStartParams: *texts
                template: *pod
