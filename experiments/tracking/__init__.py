"""`TrackingCallback`: logging a user's own `fit`."""
