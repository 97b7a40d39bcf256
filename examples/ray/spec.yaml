# A whole cluster for Ray, in the deployment's network: CPU nodes for the head, Spot for inference, On-Demand for training.
cluster_name: ray-prod
# admin_principal_arns: [arn:aws:iam::111122223333:role/platform]
cpu_node_min_size: 2
cpu_node_desired_size: 3
cpu_node_max_size: 10
gpu_policy_max_per_group: 8
gpu_policy_max_total: 16
gpu_worker_groups:
  inference:
    instance_types: [g4dn.xlarge, g5.xlarge]
    max_size: 4
  training:
    instance_types: [p4d.24xlarge]
    max_size: 1
    capacity_type: ON_DEMAND
