"""The index: how well it predicts retraining, what it costs, whether it finds facts, and a use that pays."""
