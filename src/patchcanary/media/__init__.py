"""Reading images, video, live streams and labels, and writing pictures and video."""
