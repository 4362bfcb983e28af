"""What all layers share: batches, ids, sources of examples, calling a model, memory, random state and processes."""
