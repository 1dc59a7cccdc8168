"""The problems that come with kopt."""
