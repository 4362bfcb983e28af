"""Other libraries on the shared workloads. `benchmarks/requirements.txt` says how to install them.

Each module imports its library, so an ImportError means that this peer is missing and leaves the others usable.
`checkpoints` are the models that `workload.train(checkpoints=...)` collects. Scores are (Q, N), and positive where the
example pushed the query's output up.

Each attribution module's `trials` yields (setting, scores, seconds) for the settings worth trying. The seconds are
what this setting alone needs, once the model is trained.
"""
