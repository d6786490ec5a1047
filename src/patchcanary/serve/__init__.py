"""A guarded detector for Frigate's ZMQ plug-in."""
