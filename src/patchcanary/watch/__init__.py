"""`patchcanary watch`: reads cameras and recordings, gives their frames to a monitor, and reports its events."""
