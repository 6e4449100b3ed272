"""What the server keeps for Prometheus and the dashboard."""
