"""Images and video in, pictures out."""
