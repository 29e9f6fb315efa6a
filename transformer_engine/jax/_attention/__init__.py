"""Attention: request → function → context → backends → a library, or composed."""
