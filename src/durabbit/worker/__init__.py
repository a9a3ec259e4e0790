"""The I/O around the runtime: takes steps, runs activities, and makes up for lost messages."""
