"""An optimizer's settings: its constructor's arguments, their values, groups and the rate."""
