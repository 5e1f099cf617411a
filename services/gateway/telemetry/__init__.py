"""What operators see of a gateway: Prometheus metrics, the request log and spans."""
