"""What a worker does because its fleet may run several builds at once."""
