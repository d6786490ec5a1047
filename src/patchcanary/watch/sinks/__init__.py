"""The receivers of events and video. None of them can hold up the detection."""
