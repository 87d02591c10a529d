"""What runs inside a training job. Standard library only."""
