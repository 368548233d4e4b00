# Made from api/rdma-node.schema.json by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rdmanodes.rdma.dra.internal
spec:
  group: rdma.dra.internal
  scope: Cluster
  names:
    kind: RdmaNode
    plural: rdmanodes
    singular: rdmanode
  versions:
  - name: v1alpha1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        description: What a node and the cluster tell each other. It has its Node's
          name, and is owned by it
        type: object
        properties:
          spec:
            type: object
            properties:
              cordons:
                description: The NICs that are out of service, by device name
                type: object
                maxProperties: 1024
                additionalProperties:
                  type: object
                  properties:
                    reason:
                      type: string
                      maxLength: 200
                    by:
                      type: string
                      maxLength: 128
                    at:
                      type: string
                      format: date-time
