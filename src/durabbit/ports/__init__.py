"""What a store and a transport must do. Adapters implement these and are found by URL scheme."""
