"""Cameras and video in, incidents out."""
