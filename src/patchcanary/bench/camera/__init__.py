"""`bench --camera`: attacked clips and clean footage, played to every defence."""
