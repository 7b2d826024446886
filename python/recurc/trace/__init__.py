"""From a PyTorch function to a spec: `tape` records it, `rules` reads it, `emit` writes it."""
