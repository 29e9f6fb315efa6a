"""Context parallelism: attention over sequences that several ranks share."""
