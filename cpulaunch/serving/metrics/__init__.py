"""The pages that Prometheus reads. Start with server.py. worker_metrics.py adds the workers' own series."""
