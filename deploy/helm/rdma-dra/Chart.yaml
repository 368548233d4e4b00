apiVersion: v2
name: rdma-dra
description: Gives pods RDMA NICs, through DRA and the device-plugin API
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [rdma, infiniband, roce, dra, device-plugin]
