"""What ``run``, ``compare`` and ``evaluate`` share for masks and anomalies."""
