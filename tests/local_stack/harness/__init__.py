"""The local stack: the real functions on ministack, a real Kubernetes control plane and the model of the fleet."""
