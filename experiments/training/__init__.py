"""Running a trial, and telling whether an earlier one was the same."""
