"""stepwatch: a live dashboard for training jobs."""
