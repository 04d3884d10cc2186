"""Reading, batching and splitting data sets."""
