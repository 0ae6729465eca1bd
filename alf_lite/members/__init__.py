"""Working with single members: selecting, copying, resetting, routing and Polyak averaging."""
