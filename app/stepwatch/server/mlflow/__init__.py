"""The part of MLflow's tracking API that a training job uses. An experiment is a project."""
