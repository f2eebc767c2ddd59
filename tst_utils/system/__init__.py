"""The console, the launcher, the machine and its processes."""
