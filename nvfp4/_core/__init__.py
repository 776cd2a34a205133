"""The records that the public functions and the backends share."""
