"""The deep tier: how it sees torch's calls, and when it runs."""
