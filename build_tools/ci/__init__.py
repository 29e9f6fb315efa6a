"""What the workflows run. docs/contributing.md describes them."""
