"""`bench` on photos: every attack against every defence, by the grey-card protocol."""
