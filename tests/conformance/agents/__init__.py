"""One suite for every agent. `needs` and `lacks` choose its tests by the features that an agent declares."""
